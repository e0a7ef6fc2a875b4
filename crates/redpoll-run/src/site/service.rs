//! What a site's worker serves: an app whose hooks hand each call to the site's own clients.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use redpoll_sys::process::lock;
use redpoll_tensor::{Value, record};
use redpoll_worker::child::Code;
use redpoll_worker::client::service;
use redpoll_worker::{
    App, CHECK, Description, END, Fault, Request, Service, ServiceOptions, ShippedApp,
    ShippedLoader, WorkerCode,
};

use super::clients::{SiteApp, SiteClients, fault};
use super::{Site, unseen_app};
use crate::Result;
use crate::code::RunCode;

impl Site {
    /// What a worker is to serve. Updates on their way lie in a folder within `scratch`. `load` says how a
    /// simulated client runs a shipped app.
    pub fn into_code(self, scratch: PathBuf, load: Option<ShippedLoader>) -> WorkerCode {
        let (own, site) = (self.app.clone(), Arc::new(self));
        let code = move |app: App, shipped: Option<Arc<RunCode>>| {
            let (site, scratch) = (site.clone(), scratch.clone());
            Code::Here(Arc::new(move || {
                let (site, app, shipped, scratch) =
                    (site.clone(), app.clone(), shipped.clone(), scratch.clone());
                Box::new(SiteService {
                    served: SiteApp { site, app, shipped, scratch },
                    service: service(App::default()),
                    clients: None,
                })
            }))
        };
        let own = own.into_iter().map(|app| code(app, None)).collect();
        let shipped = load.map(|load| {
            Box::new(move |shipped: ShippedApp| {
                let program = if let Code::Program(program) = load(shipped.clone()) {
                    Some(program)
                } else {
                    None
                };
                let app = unseen_app(&shipped.identity.version, program);
                code(app, Some(RunCode::passed_on(shipped).into()))
            }) as _
        });
        WorkerCode { own, shipped, passes_calls_on: true }
    }
}

struct SiteService {
    served: SiteApp,
    service: Box<dyn Service + Send>,
    clients: Option<Arc<Mutex<SiteClients>>>,
}

impl Service for SiteService {
    fn describe(&self) -> Description {
        let (version, name, source) = (
            self.served.app.version.clone(),
            self.served.app.name.clone(),
            self.served.app.source.clone(),
        );
        Description { version, name, source, functions: Vec::new(), trains: true, exports: false }
    }

    fn passes_calls_on(&self) -> bool {
        true
    }

    fn prepare(&mut self, options: ServiceOptions, opening: Value) -> Result<(), Fault> {
        let clients =
            SiteClients::start(&self.served, &options, record::from_value(opening.clone())?)
                .map_err(fault)?;
        let clients = Arc::new(Mutex::new(clients));
        let (trains, evaluates) = (clients.clone(), clients.clone());
        let mut app = App::new(&self.served.app.version)
            .train(move |model, ctx| lock(&trains).train(model, ctx))
            .evaluate(move |model, ctx| lock(&evaluates).evaluate(model, ctx));
        let asks = self.served.app.any_query.as_ref().map(|_| clients.clone());
        app.any_query =
            asks.map(|it| Arc::new(move |value, ctx: &mut _| lock(&it).ask(value, ctx)) as _);
        for name in self.served.app.queries.keys() {
            let clients = clients.clone();
            app = app.query(name, move |value, ctx| lock(&clients).ask(value, ctx));
        }
        (self.service, self.clients) = (service(app), Some(clients));
        self.service.prepare(options, opening)
    }

    fn call(&mut self, request: Request<'_>) -> Result<Value, Fault> {
        match (request.function, &self.clients) {
            (END, Some(clients)) => lock(clients).finish(request.shared),
            (CHECK, Some(clients)) => lock(clients).check()?,
            _ => return self.service.call(request),
        }
        Ok(Value::None)
    }
}
