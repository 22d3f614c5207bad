//! moto, and the hand-over from and to the Go provider for AWS.
