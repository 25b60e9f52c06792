//! What users have stored keeps running. Once a format is released, its files here are never made again.
//!
//! `format-1-gpu.tar.xz` has a GPU plan for each placement, with sm_90 cubins. For the emulator it also has each kernel's
//! source and the headers of that release, so that the kernels speak the ABI that they spoke then.

use crate::support::*;
use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use strata_plan::file::{FORMAT_VERSION, decode, encode};
use strata_tests::emulator::{HostAssembler, cubin};
use tempfile::TempDir;

/// Each plan's name and KV format.
const GPU_PLANS: [(&str, &str); 4] = [("draft", "q4"), ("offloaded", "int8"), ("layers", "int8"), ("peer", "int8")];

fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|i| i * 37 % 300).collect()
}

/// Each format's folder holds only the files that differ from the formats before it.
pub fn copy_up_to(format: u32) -> Built {
    let built = Built { folder: tempfile::tempdir().unwrap() };
    for format in 1..=format {
        for entry in fs::read_dir(format!("fixtures/stored/format-{format}")).unwrap().map(Result::unwrap) {
            fs::copy(entry.path(), built.folder.path().join(entry.file_name())).unwrap();
        }
    }
    built
}

fn check_cpu_plan(built: &Built) {
    run(product("stratac").args(["check", "--deep"]).arg(built.path())).succeeded();
    let expected = Table::read(built.folder.path().join("expected.npy"));
    for step in ["--step 3", "--step 40"] {
        built.score(&tokens(40), step).assert_near(&expected, &MANIFEST["tolerances"]["float"], step);
    }
}

#[test]
fn a_cpu_plan_of_each_format_runs() {
    for format in 1..=FORMAT_VERSION {
        let built = copy_up_to(format);
        let plan = decode(&fs::read(built.path()).unwrap()).unwrap();
        assert_eq!(plan.format_version, format);
        assert_eq!(plan.target.host.cpu, strata_plan::Cpu::X86_64, "it must run on any machine that tests");
        check_cpu_plan(&built);
    }
}

#[test]
fn the_present_format_is_written_byte_for_byte() {
    let stored = fs::read(copy_up_to(FORMAT_VERSION).path()).unwrap();
    let sections = |file: &[u8]| unseal(file).into_iter().map(|section| section.bytes).collect::<Vec<_>>();
    assert!(sections(&encode(&decode(&stored).unwrap())) == sections(&stored));
}

#[test]
fn a_headers_file_with_a_fingerprint_builds_from_its_pack() {
    let built = copy_up_to(2);
    let headers = built.folder.path().join("model.headers");
    let options = ["--gpu", "none", "--ram", "8GB", "--ctx", "48", "--precision", "float", "-o"];
    run(product("stratac").arg("build").arg(headers).args(options).arg(built.path())).succeeded();
    check_cpu_plan(&built);
}

pub fn unpack() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    run(Command::new("tar").args(["-xf", "fixtures/stored/format-1-gpu.tar.xz", "-C"]).arg(folder.path())).succeeded();
    folder
}

#[test]
fn format_1_gpu_plans_verify_and_lose_nothing_in_the_present_format() {
    let folder = unpack();
    for (name, _) in GPU_PLANS {
        let path = folder.path().join(name).with_extension("sp");
        run(product("stratac").args(["check", "--deep"]).arg(&path)).succeeded();
        let explained = run(product("stratac").args(["explain", "--json"]).arg(&path)).json();
        assert!(explained["format_version"] == 1 && explained["programs"][0]["kind"] == "Window", "{explained}");
        let plan = decode(&fs::read(path).unwrap()).unwrap();
        assert!(strata_plan::Plan { format_version: 1, ..decode(&encode(&plan)).unwrap() } == plan, "{name}");
    }
}

#[test]
fn a_format_1_headers_file_stands_for_its_model() {
    let folder = unpack();
    let fit = |model| {
        let options = ["--gpu", "rtx5070", "--ram", "8GB", "--json"];
        run(product("stratac").arg("fit").arg(folder.path().join(model)).args(options)).json()["devices"].take()
    };
    assert_eq!(fit("model.headers"), fit("model.gguf"));
}

fn check_gpu_plans(program: &str, machine: fn(&str) -> &str, mut adapt: impl FnMut(&Path, &str) -> Vec<u8>) {
    let built = Built { folder: unpack() };
    let folder = built.folder.path();
    for (name, kv) in GPU_PLANS {
        fs::write(built.path(), adapt(folder, name)).unwrap();
        let expected = Table::read(folder.join(format!("expected-{kv}.npy")));
        let routing = format!("--routing {}", folder.join("routing.json").display());
        let routing = if name == "draft" { "" } else { &routing };
        for (step, count) in [("--step 7", 42), ("--step 1 --skip-checks", 5), ("--step 66 --skip-checks", 80)] {
            let found = built.score_with(program, &tokens(count), &format!("{step} {routing} {}", machine(name)));
            // A key between two 4-bit codes may round either way, as an activation does between two of 8 bits.
            let limits = &MANIFEST["tolerances"][if kv == "q4" { "int8" } else { "float" }];
            found.assert_near(&expected.rows(0..count as usize), limits, &format!("{name} {step}"));
        }
    }
}

/// The stored headers hold the emulator's primitives too, and one of those now calls its library.
fn assembler_for(headers: PathBuf) -> HostAssembler {
    let primitives = headers.join("primitives.cuh");
    let stored = fs::read_to_string(&primitives).unwrap();
    fs::write(primitives, stored.replace("running.waited_for_earlier_kernels = true", "wait_for_earlier_kernels()"))
        .unwrap();
    HostAssembler::with_headers(headers)
}

#[test]
#[ignore = "slow"]
fn format_1_gpu_plans_run_on_the_emulator() {
    let (mut assembler, mut images) = (None, HashMap::new());
    let with_emulated_kernels = |folder: &Path, name: &str| {
        let assembler = assembler.get_or_insert_with(|| assembler_for(folder.join("headers")));
        let mut sections = unseal(&fs::read(folder.join(name).with_extension("sp")).unwrap());
        let kernels = decode(&seal(1, &sections)).unwrap().kernels;
        for (index, (section, kernel)) in sections[1..].iter_mut().zip(kernels).enumerate() {
            let source = fs::read_to_string(folder.join(format!("sources/{name}/{index}.cu"))).unwrap();
            let library = images.entry(source).or_insert_with_key(|source| assembler.compile(source).unwrap());
            section.bytes = cubin(&kernel.name, kernel.arch, kernel.resources, library);
        }
        seal(1, &sections)
    };
    check_gpu_plans("strata-run-emulated", |_| "", with_emulated_kernels);
}

#[test]
#[ignore = "needs an sm_90 GPU"]
fn format_1_gpu_plans_run_on_a_real_gpu() {
    check_gpu_plans(
        "strata-run",
        |name| if ["layers", "peer"].contains(&name) { "--devices 0,0" } else { "" },
        |folder, name| fs::read(folder.join(name).with_extension("sp")).unwrap(),
    );
}
