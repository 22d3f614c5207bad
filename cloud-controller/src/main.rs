//! The cloud-controller binary.

fn main() {}
