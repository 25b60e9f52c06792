//! An image encoder of the real size costs text next to nothing on a small card.

use super::{Subject, write_hollow};
use serde_json::Value;

/// On both machines the experts alone are more than may be pinned.
#[test]
#[ignore = "slow, and needs numpy"]
fn the_encoder_takes_neither_pinned_memory_nor_speed_from_text() {
    let (subject, folder) = (Subject::standin("--tier iq3_s --mtp", Some("mtp-standin.gguf")), tempfile::tempdir());
    let encoder = folder.as_ref().unwrap().path().join("mmproj.gguf");
    write_hollow("image_encoder", &encoder, "");
    for os in ["linux", "windows"] {
        let flags = format!("--gpu rtx5070 --os {os} --ram 64GB --ctx 128k --sequences 1");
        let text = subject.assert_fits(&flags);
        let images = subject.assert_fits(&format!("{flags} --vision {}", encoder.display()));
        let figure = |report: &Value, path| report.pointer(path).unwrap().as_f64().unwrap();
        assert!(figure(&text, "/expert_tiers/pageable_bytes") > 0.0, "{os}");
        for path in ["/expert_tiers/pinned_bytes", "/expert_tiers/slots", "/estimate/decode", "/estimate/prefill"] {
            let (with, without) = (figure(&images, path), figure(&text, path));
            assert!(with >= 0.99 * without, "{os}: {path} is {with} with the encoder, and {without} without");
        }
    }
}
