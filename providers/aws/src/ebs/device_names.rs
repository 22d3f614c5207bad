//! The names under which volumes are attached.

use std::collections::HashSet;

/// Device names in order of preference. Those that people and images use come last.
pub(super) fn all() -> impl Iterator<Item = String> {
    let run = |prefix: &'static str, first, last| {
        (first..=last).map(move |c: char| format!("/dev/{prefix}{c}"))
    };
    let runs = [
        run("xvda", 'a', 'z'),
        run("xvdb", 'a', 'z'),
        run("xvdd", 'a', 'x'),
        run("xvd", 'b', 'z'),
        run("sd", 'b', 'z'),
    ];
    runs.into_iter().flatten().chain(["/dev/sda2".into()])
}

/// EC2 treats /dev/sdf and /dev/xvdf as the same name.
fn letters(name: &str) -> &str {
    name.trim_start_matches("/dev/").trim_start_matches("xvd").trim_start_matches("sd")
}

/// The first name that is not `used`. The largest instances need more names than there are letters,
/// and accept both spellings.
pub(super) fn first_free<'a>(used: impl Iterator<Item = &'a str>) -> Option<String> {
    let names: HashSet<_> = used.collect();
    let used_letters: HashSet<_> = names.iter().map(|name| letters(name)).collect();
    let unambiguous = all().find(|name| !used_letters.contains(letters(name)));
    unambiguous.or_else(|| all().find(|name| !names.contains(name.as_str())))
}

/// The EBS card for an attachment, if the instance type has two. Names are assigned in order, so
/// alternating by name keeps the cards about even.
pub(super) fn card(instance_type: &str, name: &str) -> Option<i32> {
    let (family, size) = instance_type.split_once('.')?;
    let has_two = match family.get(1..)? {
        "8gb" | "8gn" => ["48xlarge", "metal-48xl"].contains(&size),
        "8ib" | "8in" | "8idb" | "8idn" => ["96xlarge", "metal-96xl"].contains(&size),
        _ => instance_type == "g7.48xlarge",
    };
    let position = all().position(|other| other == name).filter(|_| has_two)?;
    Some(i32::from(position % 2 == 1))
}
