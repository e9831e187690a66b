fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let mut builder = tonic_prost_build::configure();
    // The coordinator keeps these in its log and snapshots.
    for name in ["Xid", "Context", "BranchRef", "Cause", "LockSet", "Stray", "RecordKey"] {
        builder = builder.message_attribute(name, "#[derive(serde::Serialize, serde::Deserialize)]");
    }
    builder.compile_fds(protox::compile(["rescind.proto"], ["proto"])?)?;
    Ok(())
}
