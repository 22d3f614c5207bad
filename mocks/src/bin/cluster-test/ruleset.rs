//! Turns frontends into iptables rules for the VPC, whose own sockets are the clients.
//!
//! A connection's first packet picks a backend, and the connection is marked with it. The mark
//! routes each packet to that machine, so that a floating IP arrives unchanged.

use std::net::Ipv4Addr;

use cloud_mocks::forwarding::{Backend, BackendState, Delivery, Firewall, Frontend};
use ipnet::Ipv4Net;

use crate::vpc::GATEWAY;

/// Source affinity looks at the last bits of the client's address.
const BUCKETS: usize = 16;

/// A frontend, with what the data plane knows of it.
pub struct Served {
    pub frontend: Frontend,
    pub ip: Ipv4Addr,
    pub healthy: Vec<Ipv4Addr>,
}

/// The connection mark, and the routing table, that lead to a machine.
pub fn mark(machine: Ipv4Addr) -> u32 {
    machine.to_bits()
}

impl Served {
    /// The backends that get new connections.
    pub fn receivers(&self) -> Vec<&Backend> {
        let in_use = self.frontend.backends.iter().filter(|backend| {
            matches!(backend.state, BackendState::InService | BackendState::Deregistering)
        });
        let healthy: Vec<_> = in_use.clone().filter(|b| self.healthy.contains(&b.ip)).collect();
        if healthy.is_empty() && self.frontend.fails_open { in_use.collect() } else { healthy }
    }
}

#[derive(Default)]
struct Tables {
    mangle: Vec<String>,
    nat: Vec<String>,
    filter: Vec<String>,
}

/// The input of `iptables-restore`.
pub fn render(all: &[Served], network: Ipv4Net) -> String {
    let mut tables = Tables::default();
    for (number, served) in all.iter().enumerate() {
        let Served { ip, frontend, .. } = served;
        let original = format!("--ctorigdst {ip} --ctorigdstport {}", frontend.port);
        let matches = format!("-p tcp -m conntrack --ctdir ORIGINAL {original}");
        tables.choose_backend(served, &matches);
        tables.translate(frontend, &matches);
        tables.admit(served, &matches, &format!("frontend-{number}"), network);
    }
    tables.mangle.push("-A OUTPUT -j CONNMARK --restore-mark".into());
    // Drops the connections of a listener that has been deleted.
    tables.filter.push("-A OUTPUT -m connmark ! --mark 0 -j DROP".into());
    let Tables { mangle, nat, filter } = tables;
    let table =
        |(name, rules): (&str, Vec<String>)| format!("*{name}\n{}\nCOMMIT\n", rules.join("\n"));
    [("mangle", mangle), ("nat", nat), ("filter", filter)].map(table).concat()
}

impl Tables {
    fn choose_backend(&mut self, served: &Served, matches: &str) {
        let receivers = served.receivers();
        let mut choose = |test: String, backend: &Backend| {
            let mark = mark(backend.ip);
            let unmarked = "-m connmark --mark 0";
            self.mangle.push(format!(
                "-A OUTPUT {matches} {unmarked} {test} -j CONNMARK --set-mark {mark}"
            ));
        };
        if served.frontend.source_affinity {
            for (bucket, backend) in receivers.iter().cycle().take(BUCKETS).enumerate() {
                choose(format!("-s 0.0.0.{bucket}/0.0.0.{}", BUCKETS - 1), backend);
            }
            return;
        }
        for (index, backend) in receivers.iter().enumerate() {
            let share = 1.0 / (receivers.len() - index) as f64;
            choose(format!("-m statistic --mode random --probability {share}"), backend);
        }
    }

    fn translate(&mut self, frontend: &Frontend, matches: &str) {
        let (Delivery::Proxied(port) | Delivery::Translated(port)) = frontend.delivery else {
            return;
        };
        for Backend { ip, .. } in &frontend.backends {
            let chosen = format!("-m connmark --mark {}", mark(*ip));
            self.nat.push(format!("-A OUTPUT {matches} {chosen} -j DNAT --to {ip}:{port}"));
        }
        if frontend.delivery == Delivery::Proxied(port) {
            self.nat.push(format!("-A POSTROUTING {matches} -j SNAT --to {GATEWAY} --random"));
        }
    }

    fn admit(&mut self, served: &Served, matches: &str, chain: &str, network: Ipv4Net) {
        let frontend = &served.frontend;
        let backends = format!("{chain}-backends");
        self.filter.insert(0, format!(":{backends} -"));
        self.firewall(chain, &frontend.firewall, &backends);
        if frontend.internal {
            self.filter.push(format!("-A OUTPUT {matches} ! -s {network} -j DROP"));
        }
        self.filter.push(format!("-A OUTPUT {matches} -j {chain}"));
        for (number, backend) in frontend.backends.iter().enumerate() {
            let machine = format!("{chain}-{number}");
            self.firewall(&machine, &backend.firewall, "ACCEPT");
            let chosen = format!("-m connmark --mark {}", mark(backend.ip));
            self.filter.push(format!("-A {backends} {chosen} -j {machine}"));
        }
        // The remaining packets found no backend, or their backend has been removed.
        let lost =
            if frontend.keeps_connections { "ACCEPT" } else { "REJECT --reject-with tcp-reset" };
        self.filter.push(format!("-A {backends} -p tcp -m connmark ! --mark 0 -j {lost}"));
        self.filter.push(format!("-A {backends} -j DROP"));
    }

    fn firewall(&mut self, chain: &str, firewall: &Firewall, admitted: &str) {
        self.filter.insert(0, format!(":{chain} -"));
        for rule in firewall {
            let not = if rule.negated { "!" } else { "" };
            let target = if rule.allow { admitted } else { "DROP" };
            self.filter.push(format!("-A {chain} {not} -s {} -j {target}", rule.source));
        }
        self.filter.push(format!("-A {chain} -j DROP"));
    }
}
