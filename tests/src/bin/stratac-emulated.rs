//! `stratac`, with the host's C++ compiler in place of NVRTC.

use strata_tests::emulator::HostAssembler;

fn main() -> std::process::ExitCode {
    stratac::main_with(std::env::args_os(), Some(Box::new(HostAssembler::default())))
}
