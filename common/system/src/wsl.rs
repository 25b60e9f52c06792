//! Linux under Windows: WSL, and Docker Desktop, which runs on it.

use strata_plan::Os;

/// The system whose GPU driver this process uses. WSL reaches Windows' through `/dev/dxg`, and has all its limits.
pub fn driver_os() -> Os {
    if std::path::Path::new("/dev/dxg").exists() { Os::Windows } else { crate::OS }
}
