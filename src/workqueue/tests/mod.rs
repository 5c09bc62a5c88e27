//! The call queue on virtual time.

mod back_end;
mod back_ends;
mod fairness;
mod retries;
mod sidecars;
mod versus_go;
