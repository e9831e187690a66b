//! Registering the handlers of steps, whose records the pool's database keeps.

use std::fmt::Display;

use futures_util::FutureExt;
use serde::{Serialize, de::DeserializeOwned};

use super::Pool;
use crate::{
    Database, Error, Step, StepId, StepOf, StepOptions, Tcc,
    step::{Compensated, register},
};

impl<DB: Database> Pool<DB> {
    /// Registers a try, confirm and cancel. Do so once, when the service starts, and keep the handle: from then
    /// on this service also finishes the steps that any other recorded under this name in this database.
    pub fn tcc<H: Tcc>(&self, options: impl Into<StepOptions>, handler: H) -> Result<StepOf<H>, Error> {
        let pool = self.clone();
        let accepted = Box::new(move || {
            let pool = pool.clone();
            async move { pool.ready().await }.boxed()
        });
        register(&self.home.rescind, &self.home.store, accepted, options.into(), handler)
    }

    /// Like [`Self::tcc`], for an action that needs no confirm. They are called as [`Tcc::attempt`] and
    /// [`Tcc::cancel`] are.
    pub fn compensated<I, O, E, A, C>(
        &self,
        options: impl Into<StepOptions>,
        action: impl Fn(StepId, I) -> A + Send + Sync + 'static,
        compensation: impl Fn(StepId, I, Option<O>) -> C + Send + Sync + 'static,
    ) -> Result<Step<I, O, E>, Error>
    where
        I: Serialize + DeserializeOwned + Send + 'static,
        O: Serialize + DeserializeOwned + Send + 'static,
        E: From<Error> + Display + Send + 'static,
        A: Future<Output = Result<O, E>> + Send + 'static,
        C: Future<Output = Result<(), E>> + Send + 'static,
    {
        let handler = Compensated {
            action: Box::new(move |id, input| action(id, input).boxed()),
            compensation: Box::new(move |id, (input, output)| compensation(id, input, output).boxed()),
        };
        self.tcc(options, handler)
    }
}
