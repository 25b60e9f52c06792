//! The shipped recipes, on hollow stand-ins for the full-size model. `scripts/test recipes` also builds their cubins.

use crate::support::*;
use serde_json::Value;
use std::path::Path;

const GIB: u64 = 1 << 30;

fn fit(folder: &Path, recipe: &str, tier: &str, options: &str) -> Value {
    let mut command = stratac();
    command.arg("fit").arg(format!("../plans/recipes/{recipe}.toml")).arg("--json").args(options.split_whitespace());
    command.arg("--model").arg(folder.join(format!("standin-{tier}-00001-of-00002.gguf")));
    if std::fs::read_to_string(format!("../plans/recipes/{recipe}.toml")).unwrap().contains("\ndraft") {
        command.arg("--draft").arg(folder.join("mtp-standin.gguf"));
    }
    serde_json::from_str(&run(&mut command).succeeded().stdout).unwrap()
}

fn bytes(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

#[test]
#[ignore = "needs numpy"]
fn every_recipe_fits_the_full_size_model() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    python("standin.py", [folder.to_str().unwrap(), "--hollow", "--mtp", "--tier", "q2_0"]);
    python("standin.py", [folder.to_str().unwrap(), "--hollow", "--tier", "iq3_xxs"]);
    let recipes = [
        ("gb10", "q2_0", 262_144, &["sm_121"][..], None),
        ("v100", "iq3_xxs", 262_144, &["sm_70"], None),
        ("rtx5080-rtx4070ti", "iq3_xxs", 262_144, &["sm_120", "sm_89"], Some("layers")),
        ("rtx3060-pair", "q2_0", 128_000, &["sm_86", "sm_86"], Some("peer")),
        ("rtx5070", "q2_0", 131_072, &["sm_120"], None),
    ];
    assert_eq!(std::fs::read_dir("../plans/recipes").unwrap().count(), recipes.len());
    for (recipe, tier, context, archs, split) in recipes {
        let report = fit(folder, recipe, tier, "");
        let devices = report["devices"].as_array().unwrap();
        assert_eq!((&report["fits"], &report["ctx"]), (&true.into(), &context.into()), "{recipe}");
        assert_eq!(devices.iter().map(|device| &device["arch"]).collect::<Vec<_>>(), archs, "{recipe}");
        assert_eq!(report["split"]["chosen"].as_str(), split, "{recipe}");
        if recipe == "gb10" {
            // One pool holds each weight once, and the host none of the experts.
            assert_eq!(devices[0]["parts"]["experts"], report["disk"]["parts"]["experts"]);
            assert!(report["expert_tiers"].is_null() && bytes(&report["host"]["parts"]["experts"]) == 0);
            continue;
        }
        for device in devices {
            let spare = bytes(&device["budget_bytes"]) - bytes(&device["planned_bytes"]);
            assert!(spare < GIB / 64, "{recipe} leaves {spare} bytes that could hold experts");
        }
    }

    let chosen = |gpus: &str| fit(folder, "rtx5070", "q2_0", &format!("--gpu {gpus}"))["split"]["chosen"].clone();
    assert_eq!(chosen("rtx3060:12GB,h100"), "alone");
    assert_eq!(chosen("rtx3090,rtx3090"), "layers");
}
