//! Generates the CSI messages and services, without needing protoc.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let folder = "cloud-controller/proto";
    println!("cargo:rerun-if-changed={folder}");
    let descriptors = protox::compile(["csi.proto", "registration.proto"], [folder])?;
    tonic_prost_build::configure().build_client(false).btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
