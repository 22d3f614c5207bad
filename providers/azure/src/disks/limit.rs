//! The maximum number of data disks for each VM size.

/// Each line lists VM series, with `#` for the number in a size's name, then a colon and their
/// limits: `4=8` means 8 disks for the sizes from number 4 up to the next entry.
const SIZES: &str = include_str!("sizes.txt");

/// The limit of a size in a known series. A constrained-vCPU size, such as `E8-4s_v5`, has the
/// limit of its full size.
pub(super) fn known_limit(size: &str) -> Option<u32> {
    let is_digit = |c: char| c.is_ascii_digit();
    let name = size.to_uppercase();
    let name = name.trim_start_matches("STANDARD_");
    let (family, rest) = name.split_at(name.find(is_digit)?);
    let (number, rest) = rest.split_at(rest.find(|c| !is_digit(c)).unwrap_or(rest.len()));
    let features = rest.strip_prefix('-').map_or(rest, |rest| rest.trim_start_matches(is_digit));
    let series = format!("{family}#{features}");
    let number = number.parse::<u32>().ok()?;
    let mut lines = SIZES.lines().filter_map(|line| line.split_once(": "));
    let (_, steps) = lines.find(|(all, _)| all.split(' ').any(|known| known == series))?;
    let mut steps = steps.rsplit(' ').filter_map(|step| step.split_once('='));
    steps.find(|(from, _)| from.parse().is_ok_and(|from: u32| from <= number))?.1.parse().ok()
}

/// A low estimate of the limit, from the vCPU count in the name: `Standard_D4s_v5` has 4 vCPUs.
pub(super) fn estimated_limit(size: &str) -> u32 {
    let name = size.to_uppercase();
    let name = name.trim_start_matches("STANDARD_");
    let (family, rest) = name.split_at(name.find(|c: char| c.is_ascii_digit()).unwrap_or(0));
    let Some(cpus) =
        rest.split(|c: char| !c.is_ascii_digit()).next().and_then(|n| n.parse::<u32>().ok())
    else {
        return 16;
    };
    match family {
        // In these old sizes the number is not that of the vCPUs.
        "D" | "DS" if (11..=12).contains(&cpus) => 8,
        "B" | "D" | "DS" | "E" | "F" => {
            cpus.saturating_mul(2).clamp(2, if family == "B" { 16 } else { 32 })
        }
        _ => (cpus / 2).clamp(1, 8),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_is_estimated_from_the_size() {
        let sizes = [
            "Standard_D4s_v5",
            "Standard_E64ds_v4",
            "Standard_DS11_v2",
            "Standard_NC24ads_A100_v4",
            "odd",
        ];
        assert_eq!(sizes.map(estimated_limit), [8, 32, 8, 8, 16]);
    }
}
