//! The tools find the cluster, the namespace and the credentials as kubectl, `aws` and `az` do.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::User;
use cloud_mocks::process::Process;
use cloud_mocks::tap::{Fault, Refusal};
use cloud_mocks::world::World;
use serde_json::{Value, json};

const WEB: &str = "kind: Service\napiVersion: v1\nspec: {type: LoadBalancer, ports: [{port: 80}]}\n\
                   metadata:\n  name: web\n";
/// As if the flag were not given.
const NO_FLAG: &str = "--kubeconfig=";

on_both_clouds!(without_a_cluster_cidr_the_tools_run_and_say_that_routes_are_left_out);

/// A kubeconfig whose current context has the namespace `shop`, and whose context `lab` has `lab`.
fn kubeconfig(world: &World<impl MockCloud>) -> String {
    let text = std::fs::read_to_string(world.cluster.kubeconfig(User::Admin)).unwrap();
    let mut config: Value = serde_json::from_str(&text).unwrap();
    let context = |name| json!({"name": name, "context": {"cluster": "test", "user": "test", "namespace": name}});
    config["contexts"] = json!([context("lab"), context("shop")]);
    config["current-context"] = "shop".into();
    config.to_string()
}

/// Checks the exit status, and that the output or the log has `words`.
async fn expect(
    world: &World<impl MockCloud>,
    command: Command,
    line: &str,
    wanted: i32,
    words: &str,
) -> String {
    let arguments: Vec<_> = line.split(' ').collect();
    let (status, output, log) = world.tool(arguments[0], command, &arguments[1..]).await;
    let all = output + &log;
    assert!(status == wanted && all.contains(words), "{line}: {status}\n{all}");
    all
}

#[tokio::test]
async fn the_kubeconfig_the_context_and_the_namespace_are_kubectls() {
    let world = crate::on_aws().await;
    world.register_initialised(&world.cloud.launch()).await;
    world.create("api", json!({})).await;
    let folder = world.cluster.folder();
    std::fs::create_dir(folder.join(".kube")).unwrap();
    let file = world.cluster.write(".kube/config", &kubeconfig(&world));
    let first = world.cluster.write("first", "current-context: lab");
    let web = world.cluster.write("web.yaml", WEB);
    let placed = world.cluster.write("placed.yaml", &format!("{WEB}  namespace: default"));
    let [web, placed] = [&web, &placed].map(|path| path.display());
    let with = |name, value: String| {
        let mut command = world.command();
        command.env(name, value);
        command
    };

    for (line, status, words) in [
        (format!("plan -f {web}"), 2, "Service shop/web"),
        (format!("plan -f {web} --context lab"), 2, "Service lab/web"),
        (format!("plan -f {web} --context=lab -n other"), 2, "Service other/web"),
        (format!("plan -f {placed}"), 2, "Service default/web"),
        (format!("plan -f {placed} -n shop"), 1, "not in that of --namespace"),
        ("plan".into(), 2, "Service default/api"),
        ("plan --namespace shop".into(), 0, "No changes."),
        ("plan --context nope".into(), 1, "the contexts are: lab, shop"),
        ("orphans --context nope".into(), 1, "the contexts are: lab, shop"),
        ("orphans --context lab -n shop".into(), 0, "--namespace is ignored"),
        ("doctor service api".into(), 1, "there is no Service shop/api"),
        ("doctor svc/api --context lab".into(), 1, "there is no Service lab/api"),
        ("doctor service api -n default".into(), 1, "no controller has reported"),
        ("doctor service default/api -n shop".into(), 1, "is not in the namespace shop"),
        ("doctor pod api".into(), 1, "use `doctor service NAME`"),
        ("doctor".into(), 1, "Service default/api"),
        ("doctor -n shop".into(), 0, "Problems: 0"),
    ] {
        let command = with("HOME", folder.display().to_string());
        expect(&world, command, &format!("{line} {NO_FLAG}"), status, words).await;
    }
    let missing = folder.join("missing").display().to_string();
    let list = format!("{missing}:{}:{}", first.display(), file.display());
    let line = format!("plan -f {web} {NO_FLAG}");
    expect(&world, with("KUBECONFIG", list), &line, 2, "Service lab/web").await;
    expect(&world, with("HOME", missing), &line, 1, "no kubeconfig was found").await;
    let broken = world.cluster.write("broken", "users: hunter2").display().to_string();
    let said = expect(&world, with("KUBECONFIG", broken), &line, 1, "is not a kubeconfig").await;
    assert!(!said.contains("hunter2"), "{said}");
}

#[tokio::test]
async fn a_directory_is_read_as_kubectl_reads_it() {
    let world = crate::on_aws().await;
    world.register_initialised(&world.cloud.launch()).await;
    let top = world.cluster.folder().join("top");
    std::fs::create_dir_all(top.join("app/inner")).unwrap();
    std::os::unix::fs::symlink(&top, top.join("app/circle")).unwrap();
    world.cluster.write("top/app/web.yml", WEB);
    world.cluster.write("top/app/map.json", r#"{"kind": "ConfigMap", "apiVersion": "v1"}"#);
    world.cluster.write("top/app/README.md", "kind: [");
    world.cluster.write("top/app/inner/api.yaml", &WEB.replace("web", "api"));
    let top = top.display();

    let flat =
        expect(&world, world.command(), &format!("plan -f {top}/app"), 2, "default/web").await;
    let deep = expect(&world, world.command(), &format!("plan -Rf {top}"), 2, "default/web").await;

    assert!(!flat.contains("default/api") && deep.contains("default/api"), "{flat}{deep}");
    expect(&world, world.command(), &format!("plan -f {top}"), 1, "-R reads subdirectories").await;
}

async fn without_a_cluster_cidr_the_tools_run_and_say_that_routes_are_left_out(
    world: World<impl MockCloud>,
) {
    let _controller = world.start(&[]);
    world.add_node().await;
    for (tool, words) in [
        ("doctor", "unchecked routes: --cluster-cidr is not given"),
        ("plan", "routes are not planned"),
        ("orphans", "routes are not searched"),
    ] {
        let line = format!("{tool} --configure-cloud-routes --allocate-node-cidrs");
        expect(&world, world.command(), &line, 0, words).await;
        let unasked = expect(&world, world.command(), tool, 0, "").await;
        assert!(!unasked.contains(words), "{unasked}");
    }
}

#[tokio::test]
async fn an_aws_profile_gives_the_keys_and_the_region() {
    let world = crate::on_aws().await;
    world.register_initialised(&world.cloud.launch()).await;
    let profile = |name| {
        format!(
            "[profile {name}]\nregion=us-east-1\naws_access_key_id={name}-key\naws_secret_access_key=s\n"
        )
    };
    let file = world.cluster.write("aws-config", &(profile("ops") + &profile("dev")));
    let config = world.cloud.cloud_config();
    let config: Vec<_> = config.lines().filter(|line| !line.starts_with("Zone")).collect();
    let command = || {
        let mut command = world.command_with_config(&config.join("\n"));
        command.env("HOME", world.cluster.folder()).env("AWS_CONFIG_FILE", &file);
        command.env("AWS_PROFILE", "dev");
        command
    };
    let keys = || {
        let signers = world.cloud.take_signers();
        let mut keys: Vec<_> =
            signers.iter().map(|it| it.rsplit_once(' ').unwrap().0.to_owned()).collect();
        keys.dedup();
        keys
    };

    let leaked = world.cloud.administer(
        "ec2",
        "CreateSecurityGroup",
        &format!("GroupName=k8s-elb-a{:031}&GroupDescription=x&VpcId=vpc-0001", 0),
    );
    let leaked = leaked["groupId"].as_str().unwrap();
    world.cloud.set_tags(leaked, &[("kubernetes.io/cluster/prod", "owned")]);

    let delete = format!("--group-id {leaked} --region us-east-1");
    expect(&world, command(), "orphans --profile ops", 0, &format!("{delete} --profile ops")).await;
    assert_eq!(keys(), ["ops-key us-east-1"]);
    let mut keyless = command();
    keyless.env_remove("AWS_ACCESS_KEY_ID").env_remove("AWS_SECRET_ACCESS_KEY");
    expect(&world, keyless, "orphans", 0, &delete).await;
    assert_eq!(keys(), ["dev-key us-east-1"]);
    let mut in_region = command();
    in_region.env("AWS_REGION", "us-east-1");
    expect(&world, in_region, "orphans --profile nope", 1, "nope").await;
}

#[tokio::test]
async fn az_login_stands_in_for_credentials_that_this_machine_lacks() {
    let world = crate::on_azure().await;
    world.register_initialised(&world.cloud.launch()).await;
    world.cloud.state().tokens.insert("Bearer from-az".into());
    world.cloud.tap().fail("GET token", usize::MAX, Fault::Refuse(Refusal::Denied));
    let folder = world.cluster.folder();
    let install = |body: &str| {
        let az =
            world.cluster.write("az", &format!("#!/bin/sh\necho \"$@\" >>\"$0.calls\"\n{body}"));
        std::fs::set_permissions(az, PermissionsExt::from_mode(0o755)).unwrap();
        world.cluster.write("az.calls", "");
    };
    let calls = || std::fs::read_to_string(folder.join("az.calls")).unwrap();
    let command = |mut overlay: Value| {
        // A null removes the client secret from the config, unless the overlay sets one.
        overlay["aadClientSecret"] = overlay["aadClientSecret"].take();
        let mut command = world.command_with_config(&world.cloud.config_with(overlay));
        command.env("PATH", folder);
        command
    };
    let token =
        r#"echo '{"accessToken": "from-az", "expires_on": 99999999999, "tokenType": "Bearer"}'"#;
    let missing = folder.join("missing");

    for overlay in [
        json!({}),
        json!({"useManagedIdentityExtension": true}),
        json!({"aadClientCertPath": missing}),
        json!({"useFederatedWorkloadIdentityExtension": true, "aadFederatedTokenFile": missing}),
    ] {
        install(token);
        expect(&world, command(overlay.clone()), "orphans", 0, "credentials of `az login`").await;
        assert!(calls().lines().count() == 1 && calls().contains("--tenant 2222"), "{}", calls());
        install("echo 'ERROR: not signed in' >&2; exit 1");
        expect(&world, command(overlay), "orphans", 1, "run `az login`").await;
    }

    // A wrong secret is reported, and the controller never falls back to a user's credentials.
    install(token);
    expect(&world, command(json!({"aadClientSecret": "wrong"})), "orphans", 1, "signing in").await;
    let log = Process::spawn(command(json!({})).arg("--dry-run")).failure().await;
    assert!(log.contains("every other credential"), "{log}");
    assert_eq!(calls(), "");
    expect(&world, world.command(), "plan --profile ops", 1, "--profile is for AWS").await;
}
