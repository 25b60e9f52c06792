//! What users have stored keeps running. Once a format is released, its files here are never made again.
//!
//! `format-N-gpu.tar.xz` has GPU plans with sm_90 cubins. For the emulator it also has each kernel's source and the
//! headers of that release, so that the kernels speak the ABI that they spoke then.

use crate::support::*;
use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::process::Command;
use strata_plan::file::{FORMAT_VERSION, decode, encode};
use strata_tests::emulator::{HostAssembler, cubin};

/// Format 1 has a plan for each placement. Format 2 adds what it brought: `sequences` is `offloaded` for two
/// sequences, with prefetch and the CPU's share of a chunk, `partly-pinned` the same with over half of its experts
/// pinned, and `images` a `qwen35` with dense attention, YaRN, a draft block and an image encoder.
const GPU_PLANS: [(u32, &str); 7] =
    [(1, "draft"), (1, "offloaded"), (1, "layers"), (1, "peer"), (2, "sequences"), (2, "partly-pinned"), (2, "images")];

fn tokens(count: u32) -> Vec<u32> {
    (0..count).map(|i| i * 37 % 300).collect()
}

/// Each format's folder holds only the files that differ from the formats before it.
pub fn copy_up_to(format: u32) -> Built {
    let built = Built::empty(Programs::Emulated);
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
    let (cpu, gpu) = (copy_up_to(FORMAT_VERSION), unpack(Programs::Emulated));
    let names = GPU_PLANS.iter().filter(|(format, _)| *format == FORMAT_VERSION).map(|(_, name)| name);
    let sections = |file: &[u8]| unseal(file).into_iter().map(|section| section.bytes).collect::<Vec<_>>();
    for path in names.map(|name| gpu.folder.path().join(name).with_extension("sp")).chain([cpu.path()]) {
        let stored = fs::read(&path).unwrap();
        assert!(sections(&encode(&decode(&stored).unwrap())) == sections(&stored), "{}", path.display());
    }
}

#[test]
fn a_headers_file_with_a_fingerprint_builds_from_its_pack() {
    let built = copy_up_to(2);
    let headers = built.folder.path().join("model.headers");
    let options = ["--gpu", "none", "--ram", "8GB", "--ctx", "48", "--precision", "float", "-o"];
    run(product("stratac").arg("build").arg(headers).args(options).arg(built.path())).succeeded();
    check_cpu_plan(&built);
}

/// A later format's plans use the packs of earlier ones, so all go into one folder.
pub fn unpack(programs: Programs) -> Built {
    let built = Built::empty(programs);
    for format in 1..=FORMAT_VERSION {
        let archive = format!("fixtures/stored/format-{format}-gpu.tar.xz");
        run(Command::new("tar").args(["-xf", &archive, "-C"]).arg(built.folder.path())).succeeded();
    }
    built
}

#[test]
fn gpu_plans_verify_and_lose_nothing_in_the_present_format() {
    let built = unpack(Programs::Emulated);
    for (format_version, name) in GPU_PLANS {
        let path = built.folder.path().join(name).with_extension("sp");
        run(product("stratac").args(["check", "--deep"]).arg(&path)).succeeded();
        let explained = run(product("stratac").args(["explain", "--json"]).arg(&path)).json();
        assert_eq!(explained["format_version"], format_version);
        assert_eq!(explained["programs"][0]["kind"], "Window");
        let plan = decode(&fs::read(path).unwrap()).unwrap();
        assert!(strata_plan::Plan { format_version, ..decode(&encode(&plan)).unwrap() } == plan, "{name}");
    }
}

#[test]
fn a_format_1_headers_file_stands_for_its_model() {
    let built = unpack(Programs::Emulated);
    let fit = |model| {
        let (model, options) = (built.folder.path().join(model), ["--gpu", "rtx5070", "--ram", "8GB", "--json"]);
        run(product("stratac").arg("fit").arg(model).args(options)).json()["devices"].take()
    };
    assert_eq!(fit("model.headers"), fit("model.gguf"));
}

fn check_text(built: &Built, kv: &str, options: &str, name: &str) {
    let expected = Table::read(built.folder.path().join(format!("expected-{kv}.npy")));
    // A key between two 4-bit codes may round either way, as an activation does between two of 8 bits.
    let limits = &MANIFEST["tolerances"][if kv == "q4" { "int8" } else { "float" }];
    for (step, count) in [("--step 7", 42), ("--step 1 --skip-checks", 5), ("--step 66 --skip-checks", 80)] {
        let found = built.score(&tokens(count), &format!("{step} {options}"));
        found.assert_near(&expected.rows(0..count as usize), limits, &format!("{name} {step}"));
    }
}

fn check_image(built: &Built) {
    let (mut tokens, expected) = (tokens(80), Table::read(built.folder.path().join("expected-images.npy")));
    tokens[12..24].fill(built.plan().vision.unwrap().token);
    for step in ["--step 7", "--step 66 --skip-checks"] {
        let found = built.score(&tokens, &format!("{step} --every 4 --image fixtures/vision/small.png"));
        found.assert_near(&expected, &MANIFEST["tolerances"]["float"], &format!("images {step}"));
    }
}

/// `adapt` is given the folder, and a plan's format, name and bytes. `pair` has the options of a plan for two GPUs.
fn check_gpu_plans(programs: Programs, pair: &str, mut adapt: impl FnMut(&Path, (u32, &str), Vec<u8>) -> Vec<u8>) {
    let built = unpack(programs);
    let folder = built.folder.path();
    let routing = format!("--routing {}", folder.join("routing.json").display());
    for (format, name) in GPU_PLANS {
        let stored = fs::read(folder.join(name).with_extension("sp")).unwrap();
        fs::write(built.path(), adapt(folder, (format, name), stored)).unwrap();
        match name {
            "images" => check_image(&built),
            "draft" => check_text(&built, "q4", "", name),
            "layers" | "peer" => check_text(&built, "int8", &format!("{routing} {pair}"), name),
            _ => check_text(&built, "int8", &routing, name),
        }
    }
}

fn assembler_for(folder: &Path, format: u32) -> HostAssembler {
    if format > 1 {
        return HostAssembler::with_headers(folder.join(format!("headers-{format}")));
    }
    // The stored headers hold the emulator's primitives too, and one of format 1's now calls its library.
    let primitives = folder.join("headers/primitives.cuh");
    let stored = fs::read_to_string(&primitives).unwrap();
    fs::write(primitives, stored.replace("running.waited_for_earlier_kernels = true", "wait_for_earlier_kernels()"))
        .unwrap();
    HostAssembler::with_headers(folder.join("headers"))
}

#[test]
#[ignore = "slow"]
fn gpu_plans_run_on_the_emulator() {
    let mut releases = HashMap::new();
    check_gpu_plans(Programs::Emulated, "", |folder, (format, name), stored| {
        let (assembler, images) =
            releases.entry(format).or_insert_with(|| (assembler_for(folder, format), HashMap::new()));
        let (mut sections, kernels) = (unseal(&stored), decode(&stored).unwrap().kernels);
        let cubins = sections.iter_mut().filter(|section| section.kind == 2);
        for (index, (section, kernel)) in cubins.zip(kernels).enumerate() {
            let source = fs::read_to_string(folder.join(format!("sources/{name}/{index}.cu"))).unwrap();
            let library = images.entry(source).or_insert_with_key(|source| assembler.compile(source).unwrap());
            section.bytes = cubin(&kernel.name, kernel.arch, kernel.resources, library);
        }
        seal(format, &sections)
    });
}

#[test]
#[ignore = "needs an sm_90 GPU"]
fn gpu_plans_run_on_a_real_gpu() {
    check_gpu_plans(Programs::Shipped, "--devices 0,0", |_, _, stored| stored);
}
