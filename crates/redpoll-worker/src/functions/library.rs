//! Functions in a shared library, with the interface of `redpoll.h`.
//!
//! A library can do anything, so only a child process of its own ever loads one.

use std::ffi::{CStr, c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::Arc;

use redpoll_sys::memory::zeroed;
use redpoll_tensor::{DType, Data, Device, Home, Spec, Tensor, Value};

use super::{Arguments, Function, Module, Timing};
use crate::Fault;

const VERSION: i32 = 1;
/// What DLPack asks of a tensor's data.
const ALIGNMENT: usize = 256;

#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DLDataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

#[repr(C)]
struct DLTensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    dtype: DLDataType,
    shape: *mut i64,
    strides: *mut i64,
    byte_offset: u64,
}

#[repr(C)]
struct RedpollCall {
    version: i32,
    count: i32,
    arguments: *const DLTensor,
    device: [i32; 2],
    result: unsafe extern "C" fn(*mut RedpollCall, DLDataType, i32, *const i64) -> *mut c_void,
    /// The library sees only the fields above.
    results: Vec<Buffer>,
    given: usize,
}

type EntryPoint = unsafe extern "C" fn(*mut RedpollCall) -> *const c_char;

pub(super) struct Library(Arc<libloading::Library>);

impl Library {
    pub(super) fn load(path: &Path) -> Result<Self, Fault> {
        use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
        // SAFETY: the worker's owner has allowed its users' code, and this process holds nothing else.
        let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) };
        let library = library.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error).to_string();
            let cause = cause.replace(&format!("{}: ", path.display()), "");
            let kinds = "a module is a .py file, or a shared library for the worker's processor";
            let name = path.file_name().unwrap_or_default().display();
            Fault::new("ImportError", &format!("{name} can't be loaded: {cause}; {kinds}"))
        })?;
        Ok(Self(Arc::new(library.into())))
    }
}

impl Module for Library {
    fn function(&self, name: &str) -> Option<Arc<dyn Function>> {
        // SAFETY: `REDPOLL_FUNCTION` gives this prefix to functions of this type.
        let entry =
            *unsafe { self.0.get::<EntryPoint>(format!("redpoll_function_{name}")) }.ok()?;
        Some(Arc::new(LibraryFunction { entry, _library: self.0.clone() }))
    }
}

struct LibraryFunction {
    entry: EntryPoint,
    _library: Arc<libloading::Library>,
}

impl LibraryFunction {
    /// Lays the arguments out, and lets `use_it` make any number of calls. Gives the last's results.
    fn with<T>(
        &self,
        arguments: Arguments,
        device: Device,
        use_it: impl FnOnce(&mut dyn FnMut() -> Result<(), Fault>) -> Result<T, Fault>,
    ) -> Result<(T, Vec<Buffer>), Fault> {
        let arguments = arguments.into_positional()?.into_iter().enumerate();
        let mut buffers = arguments.map(Buffer::of_argument).collect::<Result<Vec<_>, _>>()?;
        let tensors: Vec<_> = buffers.iter_mut().map(Buffer::lend).collect();
        let mut call = RedpollCall {
            version: VERSION,
            count: tensors.len() as i32,
            arguments: tensors.as_ptr(),
            device: [device.code(), device.index().into()],
            result,
            results: Vec::new(),
            given: 0,
        };
        let outcome = use_it(&mut || {
            call.given = 0;
            // SAFETY: the library is loaded, and all that `call` points to outlives the call.
            let error = unsafe { (self.entry)(&raw mut call) };
            if error.is_null() {
                return Ok(());
            }
            // SAFETY: the header asks for a C string that outlives the call.
            Err(Fault::new("Error", &unsafe { CStr::from_ptr(error) }.to_string_lossy()))
        })?;
        call.results.truncate(call.given);
        Ok((outcome, call.results))
    }
}

impl Function for LibraryFunction {
    fn call(&self, arguments: Arguments, device: Device) -> Result<Value, Fault> {
        let is_torch = |value: &Value| matches!(value, Value::Tensor(tensor) if matches!(tensor.spec().home(), Home::Torch(_)));
        let has_torch = arguments.positional.iter().any(is_torch);
        let home = if has_torch { Home::Torch(None) } else { Home::NumPy };
        let ((), results) = self.with(arguments, device, |call| call())?;
        let results = results.into_iter().map(|buffer| {
            let spec = buffer.spec.clone().at_home(home.clone());
            Ok(Tensor::from_data(spec, Data::from_owner(buffer))?.into())
        });
        let mut results = results.collect::<Result<Vec<Value>, Fault>>()?;
        Ok(if results.len() > 1 { Value::Tuple(results) } else { results.pop().into() })
    }

    fn time(
        &self,
        arguments: Arguments,
        device: Device,
        timing: &Timing,
    ) -> Result<Vec<f64>, Fault> {
        let measure = |call: &mut dyn FnMut() -> _| {
            timing.measure(|count| (0..count).try_for_each(|_| call()))
        };
        Ok(self.with(arguments, device, measure)?.0)
    }
}

/// Gives the library a buffer for its next result, or null. A timed call reuses the buffers of the call before.
///
/// # Safety
/// `call` is what the function was given, and `shape` has `ndim` entries.
unsafe extern "C" fn result(
    call: *mut RedpollCall,
    dtype: DLDataType,
    ndim: i32,
    shape: *const i64,
) -> *mut c_void {
    // SAFETY: the library passes back the `call` that it was given, as `redpoll.h` requires, and no Rust code
    // uses that `RedpollCall` until the library's function returns.
    let call = unsafe { &mut *call };
    let mut room = || {
        let dtype = *DType::ALL.iter().find(|known| in_dlpack(**known) == dtype)?;
        // SAFETY: `axis` is below `ndim`, and `redpoll.h` requires `shape` to have `ndim` entries.
        let size = |axis| usize::try_from(unsafe { *shape.add(axis) }).ok();
        let shape: Option<Vec<_>> = (0..usize::try_from(ndim).ok()?).map(size).collect();
        let spec = Spec::new(dtype, &shape?).ok()?;
        if call.results.get(call.given).is_none_or(|old| old.spec != spec) {
            call.results.truncate(call.given);
            call.results.push(Buffer::new(spec).ok()?);
        }
        call.given += 1;
        Some(call.results[call.given - 1].elements().as_mut_ptr().cast())
    };
    room().unwrap_or(ptr::null_mut())
}

fn in_dlpack(dtype: DType) -> DLDataType {
    let code = match (dtype.numpy_kind(), dtype) {
        (b'i', _) => 0,
        (b'u', _) => 1,
        (b'f', _) => 2,
        (b'b', _) => 6,
        (_, DType::F8E4M3) => 10,
        (_, DType::F8E4M3Fnuz) => 11,
        (_, DType::F8E5M2) => 12,
        (_, DType::F8E5M2Fnuz) => 13,
        _ => 4,
    };
    DLDataType { code, bits: dtype.size() as u8 * 8, lanes: 1 }
}

/// A tensor that a library may write.
struct Buffer {
    spec: Spec,
    bytes: Vec<u8>,
    start: usize,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

impl Buffer {
    fn new(spec: Spec) -> Result<Self, Fault> {
        let bytes = zeroed(spec.bytes() + ALIGNMENT)?;
        let shape: Vec<_> = spec.shape().iter().map(|size| *size as i64).collect();
        let strides = (1..=shape.len()).map(|axis| shape[axis..].iter().product()).collect();
        Ok(Self { start: bytes.as_ptr().align_offset(ALIGNMENT), spec, bytes, shape, strides })
    }

    fn of_argument((index, value): (usize, Value)) -> Result<Self, Fault> {
        let (spec, data) = match value {
            Value::Tensor(tensor) if tensor.spec().is_complex() => {
                let why = format!(
                    "argument {} is complex: give a library its two parts as float32",
                    index + 1
                );
                return Err(Fault::new("TypeError", &why));
            }
            Value::Tensor(tensor) => tensor.into_parts(),
            Value::Int(number) => Tensor::new(&[], vec![number])?.into_parts(),
            Value::Float(number) => Tensor::new(&[], vec![number])?.into_parts(),
            Value::Bool(truth) => (Spec::new(DType::Bool, &[])?, vec![u8::from(truth)].into()),
            Value::Bytes(data) => (Spec::new(DType::U8, &[data.len()])?, data),
            other => {
                let (index, kind) = (index + 1, other.kind());
                let why = format!(
                    "argument {index} is {kind}: a library takes arrays, numbers and bytes"
                );
                return Err(Fault::new("TypeError", &why));
            }
        };
        let mut buffer = Self::new(spec)?;
        data.read_at(0, buffer.elements())?;
        Ok(buffer)
    }

    fn elements(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..][..self.spec.bytes()]
    }

    fn lend(&mut self) -> DLTensor {
        DLTensor {
            data: self.elements().as_mut_ptr().cast(),
            device: [Device::CPU.code(), 0],
            ndim: self.shape.len() as i32,
            dtype: in_dlpack(self.spec.dtype()),
            shape: self.shape.as_mut_ptr(),
            strides: self.strides.as_mut_ptr(),
            byte_offset: 0,
        }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[self.start..][..self.spec.bytes()]
    }
}
