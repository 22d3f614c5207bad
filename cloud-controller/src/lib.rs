//! A Kubernetes cloud controller manager for AWS, Azure and any cloud that implements cloud-api.
