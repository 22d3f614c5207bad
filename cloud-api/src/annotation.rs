//! Reads annotations through a table of settings, which also supplies error text and docs.

use std::collections::BTreeMap;

use crate::{Error, Result, Warning};

/// How many bytes of an invalid value an error quotes.
const LONGEST_SHOWN: usize = 200;

/// The declaration of an annotation or a config key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Setting {
    /// Its full name.
    pub name: &'static str,
    /// What is allowed, worded to follow "is not": `a number of seconds (1 to 4000)`.
    pub values: &'static str,
    /// The default; empty if there is none.
    pub default: &'static str,
    /// What it does.
    pub meaning: &'static str,
}

impl Setting {
    /// Declares a setting.
    pub const fn new(
        name: &'static str,
        values: &'static str,
        default: &'static str,
        meaning: &'static str,
    ) -> Self {
        Self { name, values, default, meaning }
    }

    /// The error for a wrong value: it names the setting, the value and what is allowed.
    pub fn refuse(&self, value: &str) -> Error {
        let shown = &value[..value.floor_char_boundary(LONGEST_SHOWN)];
        let more = if shown.len() < value.len() { "..." } else { "" };
        Error::invalid(format!("{}: {shown:?}{more} is not {}", self.name, self.values))
    }
}

/// Reads the annotations of one Service.
#[derive(Clone, Copy, Debug)]
pub struct Annotations<'a>(&'a BTreeMap<String, String>);

impl<'a> Annotations<'a> {
    /// A reader of `annotations`.
    pub fn new(annotations: &'a BTreeMap<String, String>) -> Self {
        Self(annotations)
    }

    /// The value exactly as it was typed.
    pub fn raw(&self, setting: &Setting) -> Option<&'a str> {
        self.0.get(setting.name).map(String::as_str)
    }

    /// The trimmed value, unless it is absent or blank.
    pub fn text(&self, setting: &Setting) -> Option<&'a str> {
        self.raw(setting).map(str::trim).filter(|text| !text.is_empty())
    }

    /// The trimmed items of a comma-separated list, without the empty ones.
    pub fn list(&self, setting: &Setting) -> Vec<&'a str> {
        let items = self.raw(setting).unwrap_or_default().split(',');
        items.map(str::trim).filter(|item| !item.is_empty()).collect()
    }

    /// The [`text`](Self::text), parsed by `parse`.
    ///
    /// # Errors
    ///
    /// [`Setting::refuse`] if `parse` gives `None`.
    pub fn parse<T>(
        &self,
        setting: &Setting,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>> {
        self.text(setting).map(|text| parse(text).ok_or_else(|| setting.refuse(text))).transpose()
    }

    /// The message for the first annotation that is a misspelling of one of `names`, the annotations
    /// that limit who can reach a Service. `restricts` gets a misspelt name with its value, and says
    /// whether that asks for a restriction.
    pub fn misspelt_restriction(
        self,
        names: impl IntoIterator<Item = impl AsRef<str>>,
        restricts: impl Fn(&str, &str) -> bool,
    ) -> Option<String> {
        names.into_iter().find_map(|name| {
            let name = name.as_ref();
            let mut misspelt = self.misspellings_of(name);
            let (other, _) = misspelt.find(|(other, value)| restricts(other, value))?;
            Some(format!(
                "{other} is not known, and the Service is more exposed without it; did you mean \
                 {name}?"
            ))
        })
    }

    /// The names and values of the annotations whose name is close to `name`: in another case, under
    /// another prefix, or with up to two wrong letters.
    fn misspellings_of(self, name: &str) -> impl Iterator<Item = (&'a str, &'a str)> {
        let stem = |name: &str| name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let wanted = stem(name);
        let is_near = move |other: String| {
            other.len().abs_diff(wanted.len()) <= 2 && strsim::osa_distance(&other, &wanted) <= 2
        };
        let all = self.0.iter().map(|(other, value)| (other.as_str(), value.as_str()));
        all.filter(move |(other, _)| *other != name && is_near(stem(other)))
    }

    /// A warning, with the closest known name, for each annotation that matches `is_ours` but is
    /// not in `table`.
    pub fn unknown(&self, table: &[Setting], is_ours: impl Fn(&str) -> bool) -> Vec<Warning> {
        let known = |name: &str| table.iter().any(|setting| setting.name == name);
        let warn = |name: &String| {
            let nearest = table.iter().min_by_key(|s| strsim::damerau_levenshtein(name, s.name));
            let hint = nearest.map(|s| format!("; did you mean {}?", s.name)).unwrap_or_default();
            Warning::new(
                "UnknownAnnotation",
                format!("{name} is not known and has no effect{hint}"),
            )
        };
        self.0.keys().filter(|name| is_ours(name) && !known(name)).map(warn).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const IDLE: Setting = Setting::new("x/idle-timeout", "a number of seconds", "60", "");
    const SUBNETS: Setting = Setting::new("x/subnets", "a list", "", "");

    fn map(name: &str, value: &str) -> BTreeMap<String, String> {
        BTreeMap::from([(name.to_owned(), value.to_owned())])
    }

    #[test]
    fn a_wrong_value_names_the_annotation_the_value_and_what_is_allowed() {
        let map = map(IDLE.name, "soon");
        let error = Annotations::new(&map).parse(&IDLE, |t| t.parse::<u16>().ok()).unwrap_err();
        assert_eq!(error.to_string(), r#"x/idle-timeout: "soon" is not a number of seconds"#);
    }

    #[test]
    fn list_items_are_trimmed() {
        assert_eq!(Annotations::new(&map(SUBNETS.name, " a , b,")).list(&SUBNETS), ["a", "b"]);
    }

    #[test]
    fn an_unknown_annotation_gets_the_nearest_known_name() {
        let map = map("x/idel-timeout", "5");
        let warnings = Annotations::new(&map).unknown(&[SUBNETS, IDLE], |n| n.starts_with("x/"));
        assert!(warnings[0].message.ends_with("did you mean x/idle-timeout?"));
    }
}
