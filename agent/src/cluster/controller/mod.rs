//! The controllers, behind one list-and-watch loop.
