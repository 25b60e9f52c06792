//! `--gpu auto` against a stand-in for the NVIDIA driver.

use crate::Folder;
use std::process::Command;

/// The largest card is too old to be supported, and the last drives the display.
const SOURCE: &str = r#"
#include <cstring>
struct { const char* name; int major, minor, multiprocessors; unsigned long mib; } const cards[] = {
    {"Tesla P40", 6, 1, 30, 24438}, {"NVIDIA GeForce RTX 3060", 8, 6, 28, 11906}, {"NVIDIA GeForce RTX 5080", 12, 0, 84, 15900}};
extern "C" {
int cuInit(unsigned) { return STATUS; }
int cuDeviceGetCount(int* count) { *count = COUNT; return 0; }
int cuDeviceGet(int* device, int index) { *device = index; return 0; }
int cuDeviceGetName(char* name, int room, int device) { std::strncpy(name, cards[device].name, room); return 0; }
int cuDeviceTotalMem_v2(unsigned long* bytes, int device) { *bytes = cards[device].mib << 20; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
    switch (which) {
        case 16: *value = cards[device].multiprocessors; return 0;
        case 17: *value = device == COUNT - 1; return 0;
        case 18: *value = 0; return 0;
        case 36: *value = 15000000; return 0;
        case 37: *value = 256; return 0;
        case 75: *value = cards[device].major; return 0;
        case 76: *value = cards[device].minor; return 0;
    }
    return 1;
}
}"#;

fn with_driver(status: u32, cards: u32) -> Folder {
    let folder = Folder::new();
    folder.write("driver/driver.cpp", SOURCE);
    let built = Command::new("c++")
        .args(["-shared", "-fPIC", "driver.cpp", "-o", "libcuda.so.1"])
        .args([format!("-DSTATUS={status}"), format!("-DCOUNT={cards}")])
        .current_dir(folder.path("driver"))
        .status();
    assert!(built.unwrap().success());
    folder
}

#[test]
fn auto_takes_the_largest_supported_card_with_the_drivers_total() {
    let folder = with_driver(0, 3);
    let device = &folder.json("fit", 0)["devices"][0];
    assert!(device["arch"] == "sm_120" && device["budget_bytes"] == (15_900u64 - 768) << 20, "{device}");
    assert_eq!(folder.json("fit --gpu auto:2GB", 0)["devices"][0]["budget_bytes"], 2u64 << 30);
    assert_eq!(folder.json("gpus", 0)["machine"]["gpus"][2]["gigabytes_per_second"], 960);
    assert!(folder.succeeds("gpus").contains("Tesla P40, sm_61 (not supported: too old)"));
}

#[test]
fn only_the_absence_of_a_gpu_means_the_cpu() {
    assert!(with_driver(100, 0).succeeds("fit").contains("No NVIDIA GPU was found"));
    with_driver(803, 3).fails("fit", 4, "CUDA error 803");
    with_driver(0, 1).fails("fit", 4, "the Tesla P40 is sm_61 (Pascal), which is too old");
}

#[test]
fn the_card_that_drives_the_display_keeps_its_reserve_wherever_it_is() {
    let devices = &with_driver(0, 3).json("fit --split layers --os linux", 0)["devices"];
    assert_eq!(devices[0]["budget_bytes"], (11_906u64 - 256) << 20);
    assert_eq!(devices[1]["budget_bytes"], (15_900u64 - 768) << 20);
}
