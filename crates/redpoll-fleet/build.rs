//! Makes the messages and stubs of `fleet.proto`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=fleet.proto");
    let mut builder = tonic_prost_build::configure().build_transport(false).bytes(".");
    // `grpc/` serves the two calls that carry frames.
    builder = builder.generate_default_stubs(true);
    for shown in [
        "Summary",
        "WorkerStatus",
        "LeaseStatus",
        "RequestStatus",
        "Profile",
        "AppProfile",
        "Token",
    ] {
        builder = builder.type_attribute(shown, "#[derive(serde::Serialize)] #[non_exhaustive]");
    }
    builder = builder.field_attribute("WorkerStatus.profile", "#[serde(flatten)]");
    Ok(builder.compile_fds(protox::compile(["fleet.proto"], ["."])?)?)
}
