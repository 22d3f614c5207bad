//! How many volumes an instance can take.

const BEFORE_NITRO: [&str; 17] = [
    "c1", "c3", "c4", "d2", "h1", "i2", "i3", "m1", "m2", "m3", "m4", "r3", "r4", "t1", "t2", "x1",
    "x1e",
];

/// Families before the eighth generation whose volumes have slots of their own.
const DEDICATED: [&str; 21] = [
    "c7a", "c7i", "m7a", "m7i", "r7a", "r7i", "r7iz", "i7i", "i7ie", "g6", "g6e", "gr6", "f2",
    "u7i", "u7in", "hpc7a", "p4d", "p4de", "p5", "p5en", "p6",
];

/// Types whose accelerators or disks leave fewer slots than the rule gives, by the start of their
/// name. The first match counts.
const CRAMPED: [(&str, u32); 19] = [
    ("d3.8xlarge", 3),
    ("d3en.12xlarge", 3),
    ("d3en.", 11),
    ("d3.", 15),
    ("g5.48xlarge", 9),
    ("inf1.24xlarge", 11),
    ("mac1.", 16),
    ("mac", 10),
    ("p3dn.", 17),
    ("dl2q.", 19),
    ("g4ad.", 21),
    ("g4dn.", 22),
    ("g5", 22),
    ("inf", 23),
    ("vt1.", 23),
    ("trn1", 25),
    ("hpc", 27),
    ("p4d", 28),
    ("p", 64),
];

/// What takes up an instance's slots, beside the driver's volumes.
#[derive(Clone, Copy)]
pub(super) struct Occupants {
    /// The root volume and any others that are not the driver's.
    pub volumes: u32,
    pub interfaces: u32,
    pub instance_stores: u32,
}

pub(super) fn max_volumes(instance_type: &str, occupants: Occupants) -> u32 {
    let (series, size) = instance_type.split_once('.').unwrap_or((instance_type, ""));
    let family = series.split('-').next().unwrap_or(series);
    let generation = family.chars().find_map(|c| c.to_digit(10)).unwrap_or(0);
    let cap = CRAMPED
        .iter()
        .find(|(start, _)| instance_type.starts_with(start))
        .map_or(u32::MAX, |row| row.1);
    let slots = if BEFORE_NITRO.contains(&family) && size != "metal" {
        39
    } else if generation >= 8 || DEDICATED.contains(&family) {
        dedicated_slots(size).min(cap)
    } else {
        // Network interfaces and NVMe disks share these slots with volumes.
        27u32
            .saturating_sub(occupants.instance_stores)
            .min(cap)
            .saturating_sub(occupants.interfaces.saturating_sub(1))
    };
    slots.saturating_sub(occupants.volumes).max(1)
}

fn dedicated_slots(size: &str) -> u32 {
    match size {
        "16xlarge" => 48,
        "24xlarge" | "metal-32xl" | "metal-48xl" | "metal-96xl" => 64,
        "32xlarge" => 88,
        "48xlarge" | "96xlarge" => 128,
        "metal-16xl" | "metal-24xl" => 39,
        _ => 32,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn interfaces_and_instance_stores_count_only_where_slots_are_shared() {
        let busy = Occupants { volumes: 2, interfaces: 3, instance_stores: 1 };
        let limits =
            ["m5d.large", "m4.large", "m7i.large", "m8g.16xlarge", "g5.48xlarge", "d3.8xlarge"];
        assert_eq!(limits.map(|kind| max_volumes(kind, busy)), [22, 37, 30, 46, 5, 1]);
    }
}
