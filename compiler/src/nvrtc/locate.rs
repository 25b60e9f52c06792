//! Where an NVRTC may be.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

pub const PYTHONS: [&str; 3] = ["python3", "python", "py"];

const LIBRARIES: [&str; 2] =
    if cfg!(windows) { ["nvrtc64_120_0.dll", "nvrtc64_130_0.dll"] } else { ["libnvrtc.so.12", "libnvrtc.so.13"] };

/// Where toolkits and NVIDIA's pip packages keep it, below their own top folder.
const LAYOUTS: [&str; 9] = [
    "",
    "lib64",
    "lib",
    "bin",
    "bin/x64",
    "nvidia/cuda_nvrtc/lib",
    "nvidia/cuda_nvrtc/bin",
    "nvidia/cu13/lib",
    "nvidia/cu13/bin/x86_64",
];

/// Absolute paths, and bare names for the system's loader, best first. Python is asked only if nothing else serves.
pub fn candidates(chosen: Option<&Path>) -> Box<dyn Iterator<Item = PathBuf>> {
    if let Some(path) = chosen {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        return Box::new(if path.is_dir() { libraries_under(path) } else { vec![path] }.into_iter());
    }
    let named = ["CUDA_HOME", "CUDA_PATH", "VIRTUAL_ENV", "CONDA_PREFIX"].into_iter().filter_map(env::var_os);
    let toolkits = children(Path::new("/usr/local"), "cuda").into_iter().chain(["/opt/cuda".into()]);
    let beside = env::current_exe().ok().and_then(|program| site_packages(&program));
    let folders = beside.into_iter().chain(super::install_folder()).chain(named.map(PathBuf::from)).chain(toolkits);
    let from_python = PYTHONS.into_iter().flat_map(python_folders).flat_map(libraries_under);
    Box::new(folders.flat_map(libraries_under).chain(LIBRARIES.map(PathBuf::from)).chain(from_python))
}

/// Where the wheel that holds `program`, if one does, has had its dependencies installed.
fn site_packages(program: &Path) -> Option<PathBuf> {
    let is_for_packages = |folder: &&Path| folder.ends_with("site-packages") || folder.ends_with("dist-packages");
    program.ancestors().find(is_for_packages).map(Path::to_owned)
}

/// `top` is a toolkit, a Python environment, its `site-packages`, or the library's own folder.
fn libraries_under(top: PathBuf) -> Vec<PathBuf> {
    if !top.is_absolute() {
        return Vec::new();
    }
    let environments = children(&top.join("lib"), "python").into_iter().chain([top.join("Lib")]);
    let tops = [top].into_iter().chain(environments.map(|folder| folder.join("site-packages")));
    let folders = tops.flat_map(|top| LAYOUTS.map(|layout| top.join(layout)));
    folders.flat_map(|folder| LIBRARIES.map(|name| folder.join(name))).filter(|path| path.is_file()).collect()
}

fn python_folders(python: &str) -> Vec<PathBuf> {
    let answer = Command::new(python).args(["-X", "utf8", "-c", r"import sys; print(*sys.path, sep='\n')"]).output();
    let text = answer.map(|answer| answer.stdout).unwrap_or_default();
    String::from_utf8_lossy(&text).lines().map(PathBuf::from).collect()
}

/// The entries of `folder` whose names begin with `prefix`, in order.
pub fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = entries
        .filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix))
        .map(|entry| entry.path())
        .collect();
    paths.sort();
    paths
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_program_from_a_wheel_looks_above_its_own_folder() {
        let packages = Path::new("/tools/stratac/lib/python3.12/site-packages");
        assert_eq!(site_packages(&packages.join("stratac/bin/stratac")).as_deref(), Some(packages));
        assert_eq!(site_packages(Path::new("/tmp/strata/bin/stratac")), None);
    }

    #[test]
    fn a_chosen_folder_may_be_a_toolkit_or_a_python_environment() {
        for layout in ["", "lib64", "lib/python3.12/site-packages/nvidia/cuda_nvrtc/lib", "nvidia/cu13/lib"] {
            let top = tempfile::tempdir().unwrap();
            let library = top.path().join(layout).join(LIBRARIES[1]);
            std::fs::create_dir_all(library.parent().unwrap()).unwrap();
            std::fs::write(&library, "").unwrap();
            assert_eq!(candidates(Some(top.path())).collect::<Vec<_>>(), [library]);
        }
    }
}
