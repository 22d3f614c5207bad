//! A Node's labels, packed into one string: a map would take more memory than the rest of the Node.

use std::collections::BTreeMap;
use std::fmt;

/// Ends each key and each value. Kubernetes allows it in neither.
const END: char = '\0';

/// Keys and values, sorted by key. Make one with `collect` or `from`. For a duplicate key the last
/// value wins, and a pair that contains a NUL is dropped.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Labels(Box<str>);

impl Labels {
    /// The value of a key.
    pub fn get(&self, key: &str) -> Option<&str> {
        self.iter().find_map(|(other, value)| (other == key).then_some(value))
    }

    /// Whether it has the key.
    pub fn contains_key(&self, key: &str) -> bool {
        self.get(key).is_some()
    }

    /// Each key with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut texts = self.0.split_terminator(END);
        std::iter::from_fn(move || texts.next().zip(texts.next()))
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Labels {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let pairs = pairs.into_iter().map(|(key, value)| (key.into(), value.into()));
        let mut sorted: BTreeMap<String, String> = pairs.collect();
        sorted.retain(|key, value| !key.contains(END) && !value.contains(END));
        let packed = sorted.iter().map(|(key, value)| format!("{key}{END}{value}{END}"));
        Self(packed.collect::<Vec<_>>().concat().into())
    }
}

impl<K: Into<String>, V: Into<String>, const N: usize> From<[(K, V); N]> for Labels {
    fn from(pairs: [(K, V); N]) -> Self {
        Self::from_iter(pairs)
    }
}

impl fmt::Debug for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neither_an_empty_value_nor_a_nul_makes_a_value_pass_for_a_key() {
        let labels = Labels::from([("c", ""), ("a", "old"), ("b", "x\0y"), ("a", "d"), ("e", "")]);
        assert_eq!(labels.iter().collect::<Vec<_>>(), [("a", "d"), ("c", ""), ("e", "")]);
        assert_eq!((labels.get("c"), labels.get("d")), (Some(""), None));
    }
}
