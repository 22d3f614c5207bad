//! The changes that every cloud must survive, each searched at all of its crash points.

#![allow(missing_docs, reason = "each name is the change that it searches")]

use cloud_api::{Service, TrafficPolicy};
use cloud_mocks::inspect::Inspect;

use super::{Scenario, Target};
use crate::service;

/// Declares a test for each of the named functions of a module of the search, on one target.
#[macro_export]
macro_rules! search {
    ($module:ident on $target:path: $($name:ident)+) => {
        $(
            #[test]
            fn $name() {
                $crate::search::$module::$name($target());
            }
        )+
    };
}

/// The Service `web`, open to `ranges` or, without any, to all.
pub fn web(ports: &[u16], ranges: &[&str]) -> Service {
    let mut web = service("web", ports);
    web.source_ranges = ranges.iter().map(ToString::to_string).collect();
    web
}

/// The scenario in which a synced Service is edited.
pub fn edit<C: Inspect>(target: Target<C>, old: Service, new: Service) -> Scenario<C> {
    Scenario::on(target).given(move |w| w.put(old.clone())).when(move |w| w.put(new.clone()))
}

/// Like [`edit`], with an empty Node cache until the first attempt is over.
pub fn edit_while_blind<C: Inspect>(target: Target<C>, old: Service, new: Service) -> Scenario<C> {
    put_while_blind(Scenario::on(target).given(move |w| w.put(old.clone())).alone(), new)
}

/// Applies the Service while the Node cache is empty, which it is until the first attempt ends.
pub fn put_while_blind<C: Inspect>(given: Scenario<C>, new: Service) -> Scenario<C> {
    let scenario = given.when(move |w| {
        w.edit_caches(|cluster| cluster.nodes.clear());
        w.put(new.clone());
    });
    scenario.meanwhile(|w| w.machines().iter().for_each(|machine| w.rig.join(machine)))
}

/// The scenario in which a synced Service `web` is deleted.
pub fn deletion<C: Inspect>(target: Target<C>, web: Service) -> Scenario<C> {
    let given = Scenario::on(target).given(move |w| w.put(web.clone()));
    given.when(|w| w.delete("web")).leaving_nothing()
}

/// The scenario in which a Service `web` is deleted at each point where its creation can stop.
pub fn deletion_in_mid_create<C: Inspect>(target: Target<C>, web: Service) -> Scenario<C> {
    let when = Scenario::on(target).when(move |w| w.put(web.clone()));
    when.meanwhile(|w| w.delete("web")).leaving_nothing()
}

const OFFICE: &str = "203.0.113.0/25";
const PARTNER: &str = "192.0.2.0/24";

pub fn creating(target: Target<impl Inspect>) {
    Scenario::on(target).when(|w| w.put(web(&[80], &[OFFICE]))).search();
}

pub fn creating_the_first_two_at_once(target: Target<impl Inspect>) {
    let both = [web(&[80], &[]), service("api", &[443])];
    Scenario::on(target).alone().when(move |w| both.iter().for_each(|s| w.put(s.clone()))).search();
}

pub fn changing_ports_and_sources(target: Target<impl Inspect>) {
    edit(target, web(&[80, 8080], &[]), web(&[80, 443], &[OFFICE])).search();
}

pub fn changing_sources(target: Target<impl Inspect>) {
    edit(target, web(&[80], &[OFFICE, PARTNER]), web(&[80], &[OFFICE, "198.18.0.0/15"])).search();
}

pub fn opening_to_all(target: Target<impl Inspect>) {
    edit(target, web(&[80], &[OFFICE]), web(&[80], &[])).alone().search();
}

pub fn changing_the_node_port(target: Target<impl Inspect>) {
    let mut moved = web(&[80], &[OFFICE]);
    moved.ports[0].node_port = Some(32767);
    edit(target, web(&[80], &[OFFICE]), moved).search();
}

pub fn changing_the_traffic_policy(target: Target<impl Inspect>) {
    let mut local = web(&[80], &[]);
    local.traffic_policy = TrafficPolicy::Local { health_check_port: 32767 };
    edit(target, web(&[80], &[]), local).search();
}

pub fn undoing_a_half_made_change(target: Target<impl Inspect>) {
    let change = edit(target, web(&[80], &[OFFICE]), web(&[443], &[PARTNER]));
    change.meanwhile(|w| w.put(web(&[80], &[OFFICE]))).search();
}

pub fn replacing_every_node(target: Target<impl Inspect>) {
    Scenario::on(target).when(|w| w.replace_nodes()).search();
}

pub fn deleting(target: Target<impl Inspect>) {
    deletion(target, web(&[80], &[])).search();
}

pub fn deleting_the_last(target: Target<impl Inspect>) {
    deletion(target, web(&[80], &[OFFICE])).alone().search();
}

pub fn deleting_in_mid_create(target: Target<impl Inspect>) {
    deletion_in_mid_create(target, web(&[80], &[OFFICE])).alone().search();
}

pub fn syncing_from_an_empty_node_cache(target: Target<impl Inspect>) {
    let routed = Scenario::on(target).given(|w| w.keep_routes());
    routed.when(|w| w.edit_caches(|cluster| cluster.nodes.clear())).search();
}

pub fn adding_and_deleting_routes(target: Target<impl Inspect>) {
    let scenario = Scenario::on(target).alone().given(|w| w.keep_routes()).when(|w| {
        w.end_node(&w.machines()[0]);
        (0..2).for_each(|_| w.add_node());
    });
    scenario.search();
}

pub fn tagging_instances(target: Target<impl Inspect>) {
    Scenario::on(target).alone().when(|w| w.keep_tag(true)).search();
}

pub fn untagging_instances(target: Target<impl Inspect>) {
    let tagged = Scenario::on(target).alone().given(|w| w.keep_tag(true));
    tagged.when(|w| w.keep_tag(false)).search();
}

pub fn looking_up_instances_that_have_just_started(target: Target<impl Inspect>) {
    let scenario = Scenario::on(target).alone().when(|w| {
        (0..3).for_each(|_| w.add_node());
        w.check_liveness();
    });
    scenario.search();
}
