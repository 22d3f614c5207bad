//! The Azure provider of cloud-controller.
