//! Each shipped recipe is built, cubins and all, from a hollow stand-in for the full-size model.

use crate::support::*;
use serde_json::Value;

const FOLDER: &str = "../plans/recipes";
/// Each combination of types in a layer is a kernel, and most kernels are such. So only this recipe is compiled for the
/// published mix. The others are fitted to theirs, and compiled for its commonest types.
const TYPICAL: &str = "rtx5070-iq3_s.toml";

fn check(file: &str, tier: &str, context: u32, archs: &[&str], split: Option<&str>) {
    let recipe = std::fs::canonicalize(FOLDER).unwrap().join(file);
    let model = format!("standin-{tier}-00001-of-00002.gguf");
    let mut arguments = vec![recipe.to_str().unwrap(), "--model", &model];
    for (key, standin) in [("\ndraft", "--draft=mtp-standin.gguf"), ("\nvision", "--vision=mmproj-standin.gguf")] {
        arguments.extend(std::fs::read_to_string(&recipe).unwrap().contains(key).then_some(standin));
    }
    let standin = |options| hollow_standin(&format!("--tier {tier} --mtp {options}"));
    let published = standin("");
    let fit = run(product("stratac").current_dir(&published).args(["fit", "--json"]).args(&arguments)).json();
    let built = dry_run(&standin(if file == TYPICAL { "" } else { "--commonest-types" }), &arguments);
    [fit, built].iter().for_each(|report| check_layout(report, context, archs, split));
}

fn check_layout(report: &Value, context: u32, archs: &[&str], split: Option<&str>) {
    let (devices, bytes) = (report["devices"].as_array().unwrap(), |value: &Value| value.as_u64().unwrap_or(0));
    assert_eq!(devices.iter().map(|device| &device["arch"]).collect::<Vec<_>>(), archs);
    assert_eq!((&report["ctx"], report["split"]["chosen"].as_str()), (&context.into(), split));
    if archs == ["sm_121"] {
        // One pool holds each weight once, and the host none of the experts.
        assert_eq!(devices[0]["parts"]["experts"], report["disk"]["parts"]["experts"]);
        assert!(report["expert_tiers"].is_null() && bytes(&report["host"]["parts"]["experts"]) == 0);
        return;
    }
    for device in devices {
        let spare = bytes(&device["budget_bytes"]) - bytes(&device["planned_bytes"]);
        assert!(spare < 16 << 20, "{spare} bytes that could hold experts are left");
    }
}

macro_rules! recipes {
    ($($test:ident($file:literal, $($wanted:expr),*);)*) => {
        $(
            #[test]
            #[ignore = "slow, and needs NVRTC and numpy"]
            fn $test() {
                check($file, $($wanted),*);
            }
        )*

        #[test]
        fn none_is_left_out() {
            for name in std::fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().file_name()) {
                assert!([$($file),*].iter().any(|&file| name == file), "{name:?} has no test");
            }
        }
    };
}

recipes! {
    gb10("gb10.toml", "q2_0", 262_144, &["sm_121"], None);
    rtx3060_pair("rtx3060-pair.toml", "q2_0", 128_000, &["sm_86", "sm_86"], Some("peer"));
    rtx5070("rtx5070.toml", "q2_0", 131_072, &["sm_120"], None);
    rtx5070_iq3_s("rtx5070-iq3_s.toml", "iq3_s", 131_072, &["sm_120"], None);
    rtx5080_and_rtx4070ti("rtx5080-rtx4070ti.toml", "iq3_xxs", 262_144, &["sm_120", "sm_89"], Some("layers"));
    v100("v100.toml", "iq3_xxs", 262_144, &["sm_70"], None);
}
