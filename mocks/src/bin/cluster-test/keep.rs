//! `--keep`: a new cluster without a cloud controller, for trying the manual by hand.

use std::os::unix::fs::PermissionsExt;

use cloud_mocks::cloud::CLUSTER;
use cloud_mocks::programs;

use crate::chart::CONTROL_PLANE;
use crate::rig::Rig;
use crate::shell::{say, write};
use crate::vpc::{GATEWAY, POD_RANGE};
use crate::{endpoints, image};

/// Says how to reach the cluster, and never returns.
pub async fn running(rig: &Rig) {
    let folder = &rig.folder;
    let first = rig.nodes[0].name();
    rig.kubectl(&format!("label node {first} {CONTROL_PLANE}="));
    write(folder.join("cloud-config"), &rig.cloud_config);
    write(folder.join("ca.crt"), rig.cluster.authority());

    let programs = [programs::whole_cluster(), programs::helm().with_file_name("")];
    let path = programs.into_iter().chain([image::product().with_file_name("")]);
    let mut env = endpoints::env().to_vec();
    let authority = folder.join("ca.crt").display().to_string();
    env.extend(["SSL_CERT_FILE", "AWS_CA_BUNDLE"].map(|name| (name, authority.clone())));
    // The fake's metadata service answers only Nodes.
    env.extend(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"].map(|name| (name, "made-up".into())));
    env.push(("KUBECONFIG", folder.join("kubeconfig").display().to_string()));
    let mut script = String::from("#!/bin/sh\n");
    for (name, value) in env {
        script += &format!("export {name}={}\n", quote(&value));
    }
    let path = std::env::join_paths(path).unwrap();
    script += &format!("export PATH={}:\"$PATH\"\n", quote(&path.to_string_lossy()));
    script += &format!("cd {} || exit\n", quote(concat!(env!("CARGO_MANIFEST_DIR"), "/..")));
    // `host` writes this file, since the VPC does not know its pid on the host.
    let pid = quote(&folder.join("vpc.pid").to_string_lossy());
    script += &format!("exec nsenter --net --target \"$(cat {pid})\" \"$@\"\n");
    let enter = folder.join("enter");
    write(&enter, script);
    std::fs::set_permissions(&enter, PermissionsExt::from_mode(0o700)).unwrap();

    say(format!(
        "Two Nodes wait for a cloud controller, and {first} is labelled as control plane.
  A shell with kubectl, helm and cloud-controller: {}
  Cloud config: {}
  Cluster name: {CLUSTER}
  Pod range:    {POD_RANGE}
  API server:   {GATEWAY}:{}
  Our image:    {}:test
Ctrl-C removes the cluster.",
        enter.display(),
        folder.join("cloud-config").display(),
        rig.cluster.port(),
        image::REPOSITORY,
    ));
    std::future::pending().await
}

fn quote(text: &str) -> String {
    shlex::try_quote(text).unwrap().into_owned()
}
