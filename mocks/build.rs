//! Generates a CSI client.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=../cloud-controller/proto/csi.proto");
    let descriptors = protox::compile(["csi.proto"], ["../cloud-controller/proto"])?;
    tonic_prost_build::configure().build_server(false).btree_map(".").compile_fds(descriptors)?;
    Ok(())
}
