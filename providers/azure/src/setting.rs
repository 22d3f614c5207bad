//! Declares a config key or an annotation once, as a constant and as a row of its table.

/// Declares a `Setting` constant for each row, and `ALL`, which lists them in order.
macro_rules! settings {
    ($prefix:literal; $($constant:ident = $name:literal, $values:expr, $default:literal, $meaning:expr;)+) => {
        $(pub(crate) const $constant: cloud_api::Setting =
            cloud_api::Setting::new(concat!($prefix, $name), $values, $default, $meaning);)+
        pub(crate) const ALL: &[cloud_api::Setting] = &[$($constant),+];
    };
}
