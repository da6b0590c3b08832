//! The limits of the controller.
