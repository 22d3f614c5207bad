//! Bad input at start-up, where the config comes from, and the reference pages.

use std::os::unix::process::CommandExt;
use std::process::Command;

use cloud_mocks::aws::MockAws;
use cloud_mocks::azure::MockAzure;
use cloud_mocks::cloud::MockCloud;
use cloud_mocks::cluster::User;
use cloud_mocks::process::Process;
use cloud_mocks::world::controller_command;
use serde_json::json;

use crate::BINARY;

fn bare() -> Command {
    let mut command = Command::new(BINARY);
    command.env_clear().env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

async fn refusal(flags: &[&str]) -> String {
    Process::spawn(bare().args(flags)).failure().await
}

#[tokio::test]
async fn an_unknown_provider_lists_the_known_ones() {
    for flags in [&["--cloud-provider=gce"][..], &[]] {
        assert!(refusal(flags).await.contains("the known providers are: aws, azure"));
    }
}

#[tokio::test]
async fn flags_that_cannot_work_are_refused_by_name() {
    for (flags, named) in [
        ("--configure-cloud-routes", "--cluster-cidr is required"),
        ("--controllers=tagging", "--tags and --resources"),
        ("--leader-elect-renew-deadline=20s", "--leader-elect-lease-duration"),
        (
            "--allocate-node-cidrs --cidr-allocator-type=CloudAllocator",
            "CloudAllocator is not supported",
        ),
        ("--allocate-node-cidrs --cluster-cidr=10.0.0.0/25", "--node-cidr-mask-size"),
    ] {
        let line = format!("--cloud-provider=azure --configure-cloud-routes=false {flags}");
        let log = refusal(&Vec::from_iter(line.split(' '))).await;
        assert!(log.contains(named), "{flags}: {log}");
    }
}

#[tokio::test]
async fn a_config_that_cannot_be_read_is_named_before_any_cloud_call() {
    let clouds: [Box<dyn MockCloud>; 2] =
        [Box::new(MockAws::start().await), Box::new(MockAzure::start().await)];
    let folder = tempfile::tempdir().unwrap();
    for cloud in clouds {
        let utf16: Vec<u8> = format!("\u{feff}{}", cloud.cloud_config())
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        for (name, content, cause) in [
            ("missing", None, "No such file"),
            ("huge", Some(vec![b' '; 2 << 20]), "limit of 1 MiB"),
            ("utf16", Some(utf16), "not UTF-8"),
        ] {
            let path = folder.path().join(name);
            content.inspect(|content| std::fs::write(&path, content).unwrap());
            let mut command = bare();
            command.args([
                "--configure-cloud-routes=false",
                "--cloud-provider",
                cloud.provider(),
                "--cloud-config",
            ]);

            let log = Process::spawn(command.arg(&path).envs(cloud.env())).failure().await;

            assert!(log.contains(path.to_str().unwrap()) && log.contains(cause), "{log}");
        }
        assert_eq!(cloud.tap().calls(), []);
    }
}

#[tokio::test]
async fn the_azure_charts_flags_work_with_a_config_from_a_secret_that_is_reloaded() {
    let world = crate::on_azure().await;
    let secret = |config: &str| json!({"metadata": {"name": "azure-cloud-provider"}, "stringData": {"cloud-config": config}});
    let secrets = "/api/v1/namespaces/kube-system/secrets";
    let store = async |config: &str| {
        world.cluster.patch(&format!("{secrets}/azure-cloud-provider"), &secret(config)).await
    };
    world.cluster.create(secrets, &secret(&world.cloud.cloud_config())).await;
    let program = world.cluster.folder().join("cloud-controller-manager");
    std::os::unix::fs::symlink(BINARY, &program).unwrap();
    let mut command = controller_command(&program, &world.cluster, "azure");
    command.envs(world.cloud.env()).args([
        "--allocate-node-cidrs=true",
        "--cloud-config=",
        "--cluster-cidr=10.244.0.0/16",
        "--configure-cloud-routes=true",
        "--controllers=*,-cloud-node",
        "--leader-elect=true",
        "--route-reconciliation-period=10s",
        "--enable-dynamic-reloading=true",
        "--profiling=false",
        "--profiling=false",
    ]);
    let controller = Process::spawn(&mut command);
    world.register_initialised(&world.cloud.launch()).await;
    world.expose("first", json!({})).await;
    assert_eq!(controller.log().matches("--profiling is ignored").count(), 1);
    assert!(!controller.log().contains("starting cloud-node-controller"));

    store("{ broken").await;
    controller
        .logged("keeping the old cloud config: Secret kube-system/azure-cloud-provider")
        .await;
    world.expose("second", json!({})).await;

    store(&format!("{}\n", world.cloud.cloud_config())).await;
    controller.logged("restarting the controllers").await;
    world.expose("third", json!({})).await;
}

#[tokio::test]
async fn master_replaces_the_address_in_the_kubeconfig() {
    let world = crate::on_aws().await;
    let right = std::fs::read_to_string(world.cluster.kubeconfig(User::Controller)).unwrap();
    let wrong = world
        .cluster
        .write("elsewhere", &right.replace(&world.cluster.url(), "https://127.0.0.1:1"));

    let _controller = world.start(&[
        &format!("--kubeconfig={}", wrong.display()),
        "--master",
        &world.cluster.url(),
    ]);

    let machine = world.add_node().await;
    assert_eq!(world.node(&machine).await.unwrap()["spec"]["providerID"], machine.provider_id);
}

#[test]
fn help_leads_with_the_flags_that_matter() {
    let help = String::from_utf8(bare().arg("--help").output().unwrap().stdout).unwrap();
    let flags = help.lines().filter_map(|line| line.split_whitespace().next()?.strip_prefix("--"));
    assert_eq!(
        Vec::from_iter(flags.take(4)),
        ["cloud-provider", "cloud-config", "cluster-name", "kubeconfig"]
    );
}

#[test]
fn each_help_fits_one_screen_and_says_where_the_other_flags_are() {
    let commands = "plan doctor orphans node-manager csi completions reference version".split(' ');
    let mut lines = vec![vec!["--help"], vec!["-h"], vec!["help"]];
    lines.extend(commands.flat_map(|command| [vec![command, "--help"], vec!["help", command]]));
    let mut commands: Vec<_> = lines.iter().map(|line| (bare(), &line[..])).collect();
    for name in ["cloud-node-manager", "aws-ebs-csi-driver", "azurediskplugin", "azurefileplugin"] {
        let mut command = bare();
        command.arg0(name);
        commands.push((command, &["--help"]));
    }

    for (mut command, arguments) in commands {
        let help = cloud_mocks::process::run(command.args(arguments));

        assert!(help.lines().count() <= 40, "{help}");
        assert!(help.lines().all(|line| line.chars().count() <= 100), "{help}");
        assert!(help.contains("`cloud-controller reference flags`"), "{help}");
    }
}

#[test]
fn version_is_a_command_and_a_flag() {
    for argument in ["version", "--version"] {
        let printed = cloud_mocks::process::run(bare().arg(argument));
        assert_eq!(printed, format!("cloud-controller {}\n", env!("CARGO_PKG_VERSION")));
    }
}

#[test]
fn the_reference_pages_are_what_the_code_says() {
    for page in ["flags", "config", "annotations", "metrics", "storage"] {
        let made =
            String::from_utf8(bare().args(["reference", page]).output().unwrap().stdout).unwrap();
        let path = format!("{}/docs/reference/{page}.md", env!("CARGO_MANIFEST_DIR"));
        assert!(
            std::fs::read_to_string(&path).unwrap() == made,
            "{path} is stale: run `make reference`"
        );
    }
}
