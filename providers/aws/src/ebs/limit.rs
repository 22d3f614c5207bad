//! How many volumes an instance can take.

const BEFORE_NITRO: [&str; 17] = [
    "c1", "c3", "c4", "d2", "h1", "i2", "i3", "m1", "m2", "m3", "m4", "r3", "r4", "t1", "t2", "x1",
    "x1e",
];

/// Families before the eighth generation that have a dedicated EBS attachment limit.
const DEDICATED: &[&str] = &[
    "c7a", "c7i", "f2", "g6", "g6e", "g6f", "g7", "g7e", "gr6", "gr6f", "hpc7a", "i7i", "i7ie",
    "m7a", "m7i", "p4d", "p4de", "p5", "p5e", "p5en", "p6", "r7a", "r7i", "r7iz", "trn2", "u7i",
    "u7in",
];

/// The types that follow no rule, by their number of slots after accelerators and instance stores.
const EXCEPTIONS: &[(u32, &str)] = &[
    (3, "d3.8xlarge d3en.12xlarge"),
    (9, "g5.48xlarge"),
    (
        10,
        "mac-m3ultra.metal mac-m4max.metal mac2-m1ultra.metal mac2-m2.metal mac2-m2pro.metal \
        mac2.metal",
    ),
    (11, "d3en.8xlarge inf1.24xlarge"),
    (15, "d3.4xlarge d3en.6xlarge"),
    (16, "mac1.metal"),
    (17, "p3dn.24xlarge"),
    (19, "d3en.4xlarge dl2q.24xlarge"),
    (21, "d3.2xlarge g4ad.16xlarge"),
    (22, "g4dn.12xlarge g5.12xlarge g5.24xlarge"),
    (23, "d3en.2xlarge inf1.6xlarge vt1.6xlarge"),
    (24, "d3.xlarge g4ad.8xlarge"),
    (
        25,
        "d3en.xlarge g4ad.2xlarge g4ad.4xlarge g4ad.xlarge g4dn.16xlarge g4dn.2xlarge \
        g4dn.4xlarge g4dn.8xlarge g4dn.xlarge g5.16xlarge g5.2xlarge g5.4xlarge g5.8xlarge \
        g5.xlarge g5g.16xlarge trn1.2xlarge vt1.3xlarge",
    ),
    (
        26,
        "g5g.2xlarge g5g.4xlarge g5g.8xlarge g5g.xlarge inf1.2xlarge inf1.xlarge inf2.8xlarge \
        inf2.xlarge",
    ),
    (27, "hpc7a.12xlarge hpc7a.24xlarge hpc7a.48xlarge hpc7a.96xlarge hpc8a.96xlarge"),
    (28, "inf2.24xlarge inf2.48xlarge p4d.24xlarge p4de.24xlarge trn1.32xlarge trn1n.32xlarge"),
    (39, "r7iz.metal-16xl"),
    (
        64,
        "c8a.metal-24xl c8i.metal-48xl c8ib.metal-48xl c8id.metal-48xl c8in.metal-48xl \
        m8a.metal-24xl m8azn.12xlarge m8azn.metal-12xl m8i.metal-48xl m8ib.metal-48xl \
        m8id.metal-48xl m8idb.metal-48xl m8idn.metal-48xl m8in.metal-48xl p5.48xlarge \
        p5e.48xlarge p5en.48xlarge p6-b200.48xlarge p6-b300.48xlarge r8a.metal-24xl \
        r8i.metal-48xl r8ib.metal-48xl r8id.metal-48xl r8idb.metal-48xl r8idn.metal-48xl \
        r8in.metal-48xl trn2.48xlarge x8aedz.12xlarge x8aedz.metal-12xl x8i.metal-48xl",
    ),
    (
        78,
        "c8gb.metal-48xl c8gn.metal-48xl c8ib.metal-96xl c8in.metal-96xl m8gb.metal-48xl \
        m8gn.metal-48xl m8ib.metal-96xl m8idb.metal-96xl m8idn.metal-96xl m8in.metal-96xl \
        r8gb.metal-48xl r8gn.metal-48xl r8ib.metal-96xl r8idb.metal-96xl r8idn.metal-96xl \
        r8in.metal-96xl",
    ),
    (79, "m8azn.metal-24xl r7iz.metal-32xl x8aedz.metal-24xl"),
    (128, "m8azn.24xlarge x8aedz.24xlarge x8i.64xlarge"),
];

/// What uses an instance's attachment slots, other than the driver's volumes.
#[derive(Clone, Copy)]
pub(super) struct UsedSlots {
    /// The root volume and any others that are not the driver's.
    pub volumes: u32,
    pub interfaces: u32,
    pub instance_stores: u32,
}

pub(super) fn max_volumes(instance_type: &str, used: UsedSlots) -> u32 {
    let (series, size) = instance_type.split_once('.').unwrap_or((instance_type, ""));
    let family = series.split('-').next().unwrap_or(series);
    let generation = family.chars().find_map(|c| c.to_digit(10)).unwrap_or(0);
    let listed =
        EXCEPTIONS.iter().find(|(_, types)| types.split(' ').any(|it| it == instance_type));
    let listed = listed.map(|(slots, _)| *slots);
    let slots = if BEFORE_NITRO.contains(&family) && size != "metal" {
        39
    } else if generation >= 8 || DEDICATED.contains(&family) {
        listed.unwrap_or(dedicated_slots(size))
    } else {
        // Network interfaces and NVMe disks share these slots with volumes.
        let usual = if size == "metal" { 31 } else { 27u32.saturating_sub(used.instance_stores) };
        listed.unwrap_or(usual).saturating_sub(used.interfaces.saturating_sub(1))
    };
    slots.saturating_sub(used.volumes).max(1)
}

fn dedicated_slots(size: &str) -> u32 {
    match size {
        "16xlarge" | "18xlarge" => 48,
        "24xlarge" => 64,
        "32xlarge" => 88,
        "48xlarge" | "96xlarge" | "112xlarge" | "224xlarge" => 128,
        "metal-24xl" => 39,
        "metal-48xl" | "metal-96xl" => 79,
        _ => 32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_and_instance_stores_count_only_where_slots_are_shared() {
        let busy = UsedSlots { volumes: 2, interfaces: 3, instance_stores: 1 };
        let limits =
            ["m5d.large", "m4.large", "m7i.large", "m8g.16xlarge", "g5.48xlarge", "d3.8xlarge"];
        assert_eq!(limits.map(|kind| max_volumes(kind, busy)), [22, 37, 30, 46, 5, 1]);
    }
}
