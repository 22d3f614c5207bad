//! The AWS provider of cloud-controller.
