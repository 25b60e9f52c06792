//! Host memory from `/proc` and the cgroup tree, version 1 or 2.

use crate::Ram;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// What one version of cgroups calls things.
struct Spelling {
    file_system: &'static str,
    /// Version 2 has one hierarchy for all controllers, with an empty list of them.
    controller: &'static str,
    limits: &'static [&'static str],
    usage: &'static str,
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Spelling; 2] = [
    Spelling {
        file_system: "cgroup",
        controller: "memory",
        limits: &["memory.limit_in_bytes"],
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
    Spelling {
        file_system: "cgroup2",
        controller: "",
        limits: &["memory.max", "memory.high"],
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
];

/// Reads the tree under `root`, which is `/` outside tests.
pub fn read(root: &Path) -> io::Result<Ram> {
    let meminfo = fs::read_to_string(root.join("proc/meminfo"))?;
    let bytes = |key| {
        let kibibytes = field(&meminfo, key).ok_or_else(|| io::Error::other(format!("/proc/meminfo has no {key}")))?;
        io::Result::Ok(kibibytes.saturating_mul(1024))
    };
    let mut ram = Ram { total_bytes: bytes("MemTotal:")?, available_bytes: bytes("MemAvailable:")? };
    for version in &VERSIONS {
        for group in groups(root, version).unwrap_or_default() {
            let text = |file: &str| fs::read_to_string(group.join(file)).unwrap_or_default();
            let number = |file: &str| text(file).trim().parse::<u64>().ok();
            let Some(limit) = version.limits.iter().filter_map(|file| number(file)).min() else { continue };
            let statistics = text("memory.stat");
            let reclaimable = version.reclaimable.iter().filter_map(|key| field(&statistics, key)).sum();
            let held = number(version.usage).unwrap_or(0).saturating_sub(reclaimable);
            ram.total_bytes = ram.total_bytes.min(limit);
            ram.available_bytes = ram.available_bytes.min(limit.saturating_sub(held));
        }
    }
    Ok(ram)
}

/// The folders of this process's group and of each ancestor that it can see.
fn groups(root: &Path, version: &Spelling) -> Option<Vec<PathBuf>> {
    let lists_controller = |list: &str| list.split(',').any(|name| name == version.controller);
    let memberships = fs::read_to_string(root.join("proc/self/cgroup")).ok()?;
    let group = memberships.lines().find_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        lists_controller(controllers).then_some(group)
    })?;
    let mounts = fs::read_to_string(root.join("proc/self/mountinfo")).ok()?;
    let (subtree, mount_point) = mounts.lines().find_map(|line| {
        let (mount, file_system) = line.split_once(" - ")?;
        let (mut mount, mut file_system) = (mount.split(' ').skip(3), file_system.split(' '));
        let wanted = file_system.next()? == version.file_system
            && (version.controller.is_empty() || lists_controller(file_system.nth(1)?));
        wanted.then_some((mount.next()?, mount.next()?))
    })?;
    // A container often has only its own subtree mounted.
    let below = Path::new(group).strip_prefix(subtree).unwrap_or(Path::new(""));
    let top = root.join(mount_point.trim_start_matches('/'));
    Some(below.ancestors().map(|part| top.join(part)).collect())
}

fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == key).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNIFIED: (&str, &str) = ("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 none rw");

    /// Total and available bytes on a machine that has 1,024,000 and 921,600.
    fn ram_with(files: &[(&str, &str)]) -> (u64, u64) {
        let root = tempfile::tempdir().unwrap();
        let meminfo = ("proc/meminfo", "MemTotal:  1000 kB\nMemFree:  10 kB\nMemAvailable:  900 kB\n");
        for (path, text) in files.iter().chain([&meminfo]) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let ram = read(root.path()).unwrap();
        (ram.total_bytes, ram.available_bytes)
    }

    #[test]
    fn without_a_limit_the_machine_counts() {
        assert_eq!(ram_with(&[]), (1_024_000, 921_600));
        let files = [UNIFIED, ("proc/self/cgroup", "0::/\n"), ("sys/fs/cgroup/memory.max", "max\n")];
        assert_eq!(ram_with(&files), (1_024_000, 921_600));
    }

    #[test]
    fn the_tightest_ancestor_counts_and_its_file_cache_is_free() {
        let files = [
            UNIFIED,
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "800000\n"),
            ("sys/fs/cgroup/pod/memory.max", "500000\n"),
            ("sys/fs/cgroup/pod/memory.current", "490000\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 90000\nshmem 50000\ninactive_file 300000\nactive_file 50000\n"),
        ];
        assert_eq!(ram_with(&files), (500_000, 360_000));
    }

    #[test]
    fn version_one_is_read_where_only_the_containers_subtree_is_mounted() {
        let files = [
            (
                "proc/self/mountinfo",
                "1 0 0:1 /docker/a /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu\n\
                 2 0 0:2 /docker/a /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n",
            ),
            ("proc/self/cgroup", "5:cpu:/docker/a\n4:memory:/docker/a\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "400000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "300000\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 200000\n"),
        ];
        assert_eq!(ram_with(&files), (400_000, 300_000));
    }
}
