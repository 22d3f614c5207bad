//! Tests the search itself: a wrong change is added to the provider's writes, and must be caught.

#![allow(missing_docs, reason = "each name is the sentence that it checks")]

use std::cell::Cell;

use cloud_mocks::inspect::{Inspect, Tampering};

use super::scenarios::{deletion, edit, web};
use super::{Scenario, Target, World, try_crash_points};
use crate::service;

fn with_each_write(world: &World<impl Inspect>, victim: &str, tampering: Tampering) {
    let uid = service(victim, &[]).uid;
    world.after_each_write(move |cloud, _| cloud.tamper(uid.as_str(), tampering));
}

fn sabotaged<C: Inspect>(mut it: Scenario<C>, victim: &'static str, how: Tampering) -> Scenario<C> {
    it.sabotage = Box::new(move |world| with_each_write(world, victim, how));
    it
}

fn assert_caught(scenario: Scenario<impl Inspect>, invariant: u8, words: &str) {
    let violation = try_crash_points(&scenario.settled()).expect_err("it went unnoticed");
    assert!(violation.invariant == invariant && violation.what.contains(words), "{violation}");
}

fn adding_a_port<C: Inspect>(target: Target<C>) -> Scenario<C> {
    let office = ["203.0.113.0/24"];
    edit(target, web(&[80], &office), web(&[80, 443], &office))
}

pub fn a_leak_that_only_a_crash_causes_is_caught(target: Target<impl Inspect>) {
    let (mut scenario, crashes) = (adding_a_port(target), Cell::new(false));
    scenario.sabotage = Box::new(move |world| {
        if crashes.replace(true) {
            with_each_write(world, "web", Tampering::Litter);
        }
    });
    assert_caught(scenario, 1, "extra");
}

pub fn a_state_that_needs_one_more_write_is_caught(target: Target<impl Inspect>) {
    let mut scenario = adding_a_port(target);
    scenario.afterwards = Some(Box::new(|w| w.tamper("web", Tampering::Close)));
    assert_caught(scenario, 1, "one more pass writes");
}

pub fn a_leftover_of_a_deleted_service_is_caught(target: Target<impl Inspect>) {
    let scenario = sabotaged(deletion(target, web(&[80], &[])), "web", Tampering::Litter);
    assert_caught(scenario, 2, "is reported gone");
}

pub fn harm_to_a_users_rule_is_caught(target: Target<impl Inspect>) {
    assert_caught(sabotaged(adding_a_port(target), "web", Tampering::HarmStranger), 3, "22");
}

pub fn an_outage_of_a_bystander_is_caught(target: Target<impl Inspect>) {
    let scenario = sabotaged(adding_a_port(target), "bystander", Tampering::DropListeners);
    assert_caught(scenario, 4, "default/bystander");
}

pub fn a_source_that_no_spec_admits_is_caught(target: Target<impl Inspect>) {
    assert_caught(sabotaged(adding_a_port(target), "web", Tampering::Open), 4, "admits 0.0.0.0/0");
}

pub fn a_pool_that_is_emptied_while_no_node_is_listed_is_caught(target: Target<impl Inspect>) {
    let scenario = Scenario::on(target).when(|w| {
        w.edit_caches(|cluster| cluster.nodes.clear());
        w.put(web(&[80], &[]));
    });
    assert_caught(sabotaged(scenario, "bystander", Tampering::DropMembers), 5, "no longer reaches");
}

pub fn a_live_node_that_is_reported_gone_is_caught(target: Target<impl Inspect>) {
    let scenario = Scenario::on(target).alone().when(|w| {
        // This bypasses the world's records, so the judge takes the provider's answer as wrong.
        w.rig.cloud.terminate(&w.machines()[0]);
        w.check_liveness();
    });
    assert_caught(scenario, 5, "exists and is reported gone");
}

/// Declares all the tests of this module on one target.
#[macro_export]
macro_rules! sabotage {
    ($target:path) => {
        $crate::search!(sabotage on $target:
            a_leak_that_only_a_crash_causes_is_caught
            a_state_that_needs_one_more_write_is_caught
            a_leftover_of_a_deleted_service_is_caught
            harm_to_a_users_rule_is_caught
            an_outage_of_a_bystander_is_caught
            a_source_that_no_spec_admits_is_caught
            a_pool_that_is_emptied_while_no_node_is_listed_is_caught
            a_live_node_that_is_reported_gone_is_caught
        );
    };
}
