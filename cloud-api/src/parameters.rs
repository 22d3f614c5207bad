//! The parameters of storage classes, read through a table that also documents them.

use crate::{Annotations, Error, Result, Setting, Values};

/// The prefix of the parameters that CSI sidecars add: the names of the PVC, PV and snapshot.
const METADATA: &str = "csi.storage.k8s.io/";

/// Parameters whose keys are matched in any case. A setting whose name ends in `*` is a prefix.
#[derive(Clone, Debug, Default)]
pub struct Parameters(Values);

impl Setting {
    /// Declares a parameter that is known but rejected, with the reason.
    pub const fn unsupported(name: &'static str, reason: &'static str) -> Self {
        Self::new(name, UNSUPPORTED, "", reason)
    }

    fn matches(&self, key: &str) -> bool {
        let name = self.name.to_lowercase();
        let key = key.to_lowercase();
        name.strip_suffix('*').map_or(name == key, |prefix| key.starts_with(prefix))
    }
}

const UNSUPPORTED: &str = "not supported";

impl Parameters {
    /// Reads the parameters of a class.
    ///
    /// # Errors
    ///
    /// For a key that is not in `table`, is marked as unsupported, or is given in two spellings.
    pub fn strict(given: &Values, table: &[Setting]) -> Result<Self> {
        let mut seen = std::collections::BTreeSet::new();
        for key in given.keys().filter(|key| !key.starts_with(METADATA)) {
            let distance =
                |s: &&Setting| strsim::levenshtein(&key.to_lowercase(), &s.name.to_lowercase());
            let problem = match table.iter().find(|setting| setting.matches(key)) {
                _ if !seen.insert(key.to_lowercase()) => "is given twice".to_owned(),
                Some(setting) if setting.values == UNSUPPORTED => {
                    format!("is {UNSUPPORTED}: {}", setting.meaning)
                }
                Some(_) => continue,
                None => {
                    let nearest = table.iter().min_by_key(distance);
                    format!(
                        "is not known{}",
                        nearest.map(|s| format!("; did you mean {}?", s.name)).unwrap_or_default()
                    )
                }
            };
            return Err(Error::invalid(format!("the parameter {key:?} {problem}")));
        }
        Ok(Self::lenient(given, table))
    }

    /// Reads a volume context, in which unknown keys are ignored.
    pub fn lenient(given: &Values, table: &[Setting]) -> Self {
        let canonical = |key: &String| {
            let exact = table.iter().find(|setting| setting.name.eq_ignore_ascii_case(key));
            exact.map_or_else(|| key.clone(), |setting| setting.name.to_owned())
        };
        Self(given.iter().map(|(key, value)| (canonical(key), value.clone())).collect())
    }

    /// These parameters, overridden by those of `stronger`.
    #[must_use]
    pub fn overlaid(mut self, stronger: Self) -> Self {
        self.0.extend(stronger.0);
        self
    }

    /// The trimmed value, unless it is absent or blank.
    pub fn text(&self, setting: &Setting) -> Option<&str> {
        Annotations::new(&self.0).text(setting)
    }

    /// The value, parsed by `parse`.
    ///
    /// # Errors
    ///
    /// [`Setting::refuse`] if `parse` gives `None`.
    pub fn parse<'a, T>(
        &'a self,
        setting: &Setting,
        parse: impl FnOnce(&'a str) -> Option<T>,
    ) -> Result<Option<T>> {
        Annotations::new(&self.0).parse(setting, parse)
    }

    /// A whole number that is not negative.
    ///
    /// # Errors
    ///
    /// If it is anything else.
    pub fn number(&self, setting: &Setting) -> Result<Option<u32>> {
        self.parse(setting, |text| text.parse().ok())
    }

    /// `true` or `false`, in any case.
    ///
    /// # Errors
    ///
    /// If it is anything else.
    pub fn flag(&self, setting: &Setting) -> Result<Option<bool>> {
        self.parse(setting, |text| text.to_lowercase().parse().ok())
    }

    /// The entry of `choices` that matches the value, ignoring case.
    ///
    /// # Errors
    ///
    /// If it is none of them.
    pub fn choice(
        &self,
        setting: &Setting,
        choices: &[&'static str],
    ) -> Result<Option<&'static str>> {
        self.parse(setting, |text| {
            choices.iter().copied().find(|choice| choice.eq_ignore_ascii_case(text))
        })
    }

    /// The values of all keys with the setting's prefix.
    pub fn all<'a>(&'a self, setting: &'a Setting) -> impl Iterator<Item = &'a str> {
        self.0.iter().filter(|(key, _)| setting.matches(key)).map(|(_, value)| value.as_str())
    }

    /// What a sidecar added as `csi.storage.k8s.io/<name>`, such as `pvc/name`.
    pub fn metadata(&self, name: &str) -> Option<&str> {
        self.0.get(&format!("{METADATA}{name}")).map(String::as_str)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TYPE: Setting = Setting::new("skuName", "a sku", "", "");
    const TAGS: Setting = Setting::new("tagSpecification*", "key=value", "", "");
    const TABLE: [Setting; 3] = [TYPE, TAGS, Setting::unsupported("perfProfile", "tune the node")];

    fn read(pairs: &[(&str, &str)]) -> Result<Parameters> {
        Parameters::strict(&pairs.iter().map(|&(k, v)| (k.into(), v.into())).collect(), &TABLE)
    }

    #[test]
    fn keys_match_in_any_case_and_by_prefix() {
        let given = [
            ("SKUNAME", " a "),
            ("tagspecification_1", "k=v"),
            ("csi.storage.k8s.io/pv/name", "pv"),
        ];
        let parameters = read(&given).unwrap();
        assert_eq!(
            (parameters.text(&TYPE), parameters.metadata("pv/name")),
            (Some("a"), Some("pv"))
        );
        assert_eq!(parameters.all(&TAGS).collect::<Vec<_>>(), ["k=v"]);
    }

    #[test]
    fn what_is_unknown_unsupported_or_doubled_is_refused_by_name() {
        let refusal = |pairs| read(pairs).unwrap_err().to_string();
        assert!(
            refusal(&[("skuNmae", "")])
                .ends_with(r#""skuNmae" is not known; did you mean skuName?"#)
        );
        assert!(refusal(&[("perfprofile", "")]).ends_with("is not supported: tune the node"));
        assert!(refusal(&[("skuName", ""), ("skuname", "")]).ends_with("is given twice"));
    }
}
