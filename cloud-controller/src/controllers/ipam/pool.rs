//! Allocates pod CIDRs from one cluster CIDR.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use cloud_api::IpNet;

/// Allocates ranges of one size, avoiding those that are taken. Taken ranges may have any size,
/// since the mask flags can change over a cluster's life.
#[derive(Clone, Debug)]
pub(crate) struct Pool {
    cluster: IpNet,
    prefix: u8,
    /// How many holders each range has.
    taken: BTreeMap<IpNet, usize>,
    /// The search continues from here and wraps around, so that a freed range is not reused at
    /// once, while routes to its old Node may remain.
    cursor: IpAddr,
}

impl Pool {
    /// `prefix` must be at least that of `cluster`.
    pub fn new(cluster: IpNet, prefix: u8, reserved: &[IpNet]) -> Self {
        let mut pool = Self { cluster, prefix, taken: BTreeMap::new(), cursor: cluster.network() };
        reserved.iter().for_each(|&range| pool.occupy(range));
        pool
    }

    pub(super) fn occupy(&mut self, range: IpNet) {
        *self.taken.entry(range.trunc()).or_default() += 1;
    }

    pub(super) fn release(&mut self, range: IpNet) {
        if let Some(holders) = self.taken.remove(&range.trunc()).filter(|&holders| holders > 1) {
            self.taken.insert(range.trunc(), holders - 1);
        }
    }

    /// The next free range. It stays free until it is occupied.
    pub(super) fn next_free(&mut self) -> Option<IpNet> {
        let found =
            self.free_from(self.cursor).or_else(|| self.free_from(self.cluster.network()))?;
        self.cursor = after(found).unwrap_or(self.cluster.network());
        Some(found)
    }

    fn free_from(&self, mut start: IpAddr) -> Option<IpNet> {
        loop {
            let range = IpNet::new(start, self.prefix).ok().filter(|r| self.cluster.contains(r))?;
            let mut supernets = std::iter::successors(Some(range), IpNet::supernet);
            let around = supernets.find(|wider| self.taken.contains_key(wider));
            let within = self.taken.range(range..).next().filter(|(next, _)| range.contains(*next));
            match (around, within) {
                (None, None) => return Some(range),
                (around, _) => start = after(around.unwrap_or(range))?,
            }
        }
    }
}

/// The first address past `range`.
fn after(range: IpNet) -> Option<IpAddr> {
    Some(match range.broadcast() {
        IpAddr::V4(last) => Ipv4Addr::from_bits(last.to_bits().checked_add(1)?).into(),
        IpAddr::V6(last) => Ipv6Addr::from_bits(last.to_bits().checked_add(1)?).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn net(text: &str) -> IpNet {
        text.parse().unwrap()
    }

    fn drain(pool: &mut Pool) -> Vec<String> {
        let take = || pool.next_free().inspect(|&range| pool.occupy(range));
        std::iter::from_fn(take).map(|range| range.to_string()).collect()
    }

    #[test]
    fn ranges_go_around_wider_and_narrower_ones_that_are_taken() {
        let taken =
            [net("10.0.0.0/23"), net("10.0.2.128/25"), net("10.0.4.0/22"), net("fd00::/64")];
        assert_eq!(drain(&mut Pool::new(net("10.0.0.0/21"), 24, &taken)), ["10.0.3.0/24"]);
    }

    #[test]
    fn a_freed_range_is_used_last() {
        let mut pool = Pool::new(net("fd00::/62"), 64, &[]);
        assert_eq!(pool.next_free(), Some(net("fd00::/64")));
        assert_eq!(
            drain(&mut pool),
            ["fd00:0:0:1::/64", "fd00:0:0:2::/64", "fd00:0:0:3::/64", "fd00::/64"]
        );
        pool.release(net("fd00:0:0:2::/64"));
        assert_eq!(drain(&mut pool), ["fd00:0:0:2::/64"]);
    }
}
