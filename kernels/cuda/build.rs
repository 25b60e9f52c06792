fn main() {
    // `include_dir!` cannot tell Cargo about a file that is added later.
    println!("cargo::rerun-if-changed=sources");
}
