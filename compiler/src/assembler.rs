//! What turns a kernel's source into a loadable image.

use strata_cuda::KernelSource;
use strata_plan::Resources;

/// NVRTC in the product; the tests' GPU emulator brings the host's C++ compiler.
pub trait Assembler: Sync {
    /// Everything about the assembler that can change an image. Cached images are reused only under the same text.
    fn identity(&self) -> String;

    /// Major and minor version, for the plan, if this is NVRTC.
    fn nvrtc_version(&self) -> Option<(u32, u32)> {
        None
    }

    /// Compiles for `arch`, 86 for `sm_86`, with `strata_cuda::HEADERS` as the only includes.
    /// Called from many threads at once. The error is the compiler's log.
    fn assemble(&self, kernel: &KernelSource, arch: u32) -> Result<(Vec<u8>, Resources), String>;
}
