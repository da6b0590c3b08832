//! Rolling a new CA out.
