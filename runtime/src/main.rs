fn main() -> std::process::ExitCode {
    strata_run::main_with(strata_run::driver::open_cuda)
}
