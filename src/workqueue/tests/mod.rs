//! The call queue on virtual time.

mod back_end;
mod fairness;
mod limit;
