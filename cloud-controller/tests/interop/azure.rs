//! The hand-over from and to the Go provider for Azure.
