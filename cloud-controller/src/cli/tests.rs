//! The command line reads as Go's does.

use std::time::Duration;

use proptest::prelude::*;

use super::*;

fn read(line: &str) -> Result<Command, clap::Error> {
    parse(line.split(' ').map(OsString::from))
}

fn manager(flags: &str) -> Box<ManagerFlags> {
    match read(&format!("cloud-controller-manager {flags}")) {
        Ok(Command::Manager(flags)) => flags,
        other => panic!("{flags}: {other:?}"),
    }
}

fn refusal(flags: &str) -> String {
    read(&format!("cloud-controller {flags}")).unwrap_err().to_string()
}

#[test]
fn the_definition_is_consistent() {
    definition().debug_assert();
}

#[test]
fn verbosity_has_all_of_gos_spellings() {
    for flags in ["-v=2", "-v 2", "-v2", "--v 2", "--v=2", "--v=5 -v2"] {
        assert_eq!(manager(flags).log.v, 2, "{flags}");
    }
}

#[test]
fn a_boolean_is_bare_or_has_its_value_after_an_equals_sign() {
    assert!(manager("--leader-elect=F --leader-elect").election.leader_elect);
    assert!(!manager("--leader_elect=0").election.leader_elect);
    assert!(manager("--v=1").election.leader_elect);
    assert!(refusal("--leader-elect false").contains("after `=`"));
    assert!(refusal("--leader-elect=no").contains("true or false"));
}

#[test]
fn durations_are_gos() {
    for (text, micros) in [
        ("300ms", 300_000),
        ("1.5h", 5_400_000_000),
        ("2h45m", 9_900_000_000),
        ("0", 0),
        ("7µs", 7),
    ] {
        assert_eq!(go_syntax::duration(text), Ok(Duration::from_micros(micros)), "{text}");
    }
    for text in ["", "5", "-1s", "1d", "soon"] {
        assert!(go_syntax::duration(text).is_err(), "{text}");
    }
}

#[test]
fn the_first_entry_that_names_a_controller_decides() {
    let flags = manager("--controllers -cloud-node,* --controllers=cloud-node-controller");
    assert!(!flags.wants(Controller::Node));
    assert!(flags.wants(Controller::Service) && !flags.wants(Controller::Tagging));
    assert!(!manager("--controllers=tagging").wants(Controller::Service));
    assert!(refusal("--controllers=servcie").contains("service, cloud-node"));
}

#[test]
fn only_empty_positional_arguments_pass() {
    assert_eq!(manager(" --cluster-name=a_b ").cloud.cluster_name, "a_b");
    assert!(refusal("serve").contains("no command"));
    assert!(refusal("--no-such-flag").contains("--no-such-flag"));
}

#[test]
fn what_cannot_be_honoured_is_refused_unless_it_is_off() {
    assert!(refusal("--enable-leader-migration").contains("--enable-leader-migration is not"));
    assert!(refusal("--tls-sni-cert-key=a,b").contains("--tls-cert-file"));
    assert!(refusal("--leader-elect-resource-lock=endpoints").contains("leases"));
    manager("--enable-leader-migration=false --tls-sni-cert-key=");
}

#[test]
fn the_cluster_range_is_one_or_one_for_each_family() {
    let ranges = |list: &str| manager(&format!("--cluster-cidr={list}")).cluster_cidrs("here");
    assert_eq!(ranges("10.244.0.0/16,fd00::/48").unwrap().len(), 2);
    for list in ["", "10.244.0.0", "10.0.0.0/16,10.1.0.0/16"] {
        assert!(ranges(list).unwrap_err().to_string().contains("--cluster-cidr"), "{list}");
    }
}

#[test]
fn under_the_name_cloud_node_manager_it_is_that_program() {
    let command = read("/usr/local/bin/cloud-node-manager --node-name=n1 --wait-routes=true");
    let Ok(Command::NodeManager(flags)) = command else { panic!("{command:?}") };
    assert!(flags.wait_routes && flags.serving.secure_port == 0);
}

#[test]
fn every_flag_of_the_go_programs_parses() {
    let booleans = "allocate-node-cidrs configure-cloud-routes use-service-account-credentials \
        leader-elect profiling contention-profiling allow-untagged-cloud enable-leader-migration \
        authentication-skip-lookup authentication-tolerate-lookup-failure disable-http2-serving \
        permit-port-sharing permit-address-sharing log-text-split-stream log-json-split-stream \
        webhook-disable-http2-serving tagging-controller-enable-batching enable-dynamic-reloading";
    let durations = "leader-elect-lease-duration leader-elect-renew-deadline \
        leader-elect-retry-period route-reconciliation-period node-status-update-frequency \
        min-resync-period controller-start-interval node-monitor-period log-flush-frequency \
        node-sync-period authentication-token-webhook-cache-ttl \
        authorization-webhook-cache-authorized-ttl authorization-webhook-cache-unauthorized-ttl";
    let numbers = "secure-port kube-api-qps kube-api-burst http2-max-streams-per-connection \
        concurrent-service-syncs concurrent-node-syncs concurrent-node-status-updates \
        webhook-secure-port tagging-controller-rate-limit tagging-controller-burst-limit \
        tagging-controller-concurrent-node-syncs node-cidr-mask-size node-cidr-mask-size-ipv4 \
        node-cidr-mask-size-ipv6 log-text-info-buffer-size log-json-info-buffer-size";
    let texts = "cloud-provider cloud-config cluster-name cluster-cidr controllers cert-dir \
        leader-elect-resource-name leader-elect-resource-namespace kubeconfig master tags webhooks \
        kube-api-content-type cidr-allocator-type authorization-always-allow-paths feature-gates \
        requestheader-username-headers requestheader-group-headers requestheader-uid-headers \
        requestheader-extra-headers-prefix requestheader-client-ca-file vmodule client-ca-file \
        requestheader-allowed-names external-cloud-volume-plugin leader-migration-config \
        authentication-kubeconfig authorization-kubeconfig tls-cert-file tls-private-key-file \
        tls-cipher-suites tls-curve-preferences tls-min-version tls-sni-cert-key webhook-cert-dir \
        webhook-tls-cert-file webhook-tls-private-key-file webhook-tls-cipher-suites \
        webhook-tls-curve-preferences webhook-tls-min-version webhook-tls-sni-cert-key \
        webhook-bind-address cloud-config-secret-name cloud-config-secret-namespace \
        cloud-config-key service-cluster-ip-range";
    let mut line = "--bind-address ::1 --logging-format json --resources instance \
        --leader-elect-resource-lock leases"
        .to_owned();
    for (names, value) in [(booleans, "false"), (durations, "3s"), (numbers, "7"), (texts, "")] {
        line.extend(names.split(' ').map(|name| format!(" --{name}={value}")));
    }
    assert_eq!(manager(&line).serving.secure_port, 7);
}

proptest! {
    #[test]
    fn no_duration_panics_or_overflows_the_clock(text in "[-+0-9.a-zµ]{0,24}") {
        if let Ok(duration) = go_syntax::duration(&text) {
            prop_assert!(std::time::Instant::now().checked_add(duration * 4).is_some());
        }
    }
}
