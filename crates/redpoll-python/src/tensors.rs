//! NumPy's arrays and PyTorch's tensors, borrowed on the way in and handed over on the way out.

use std::ffi::c_int;
use std::ptr;

use numpy::npyffi::{self, NpyTypes, PY_ARRAY_API};
use numpy::{PyArrayDescr, PyArrayDescrMethods, PyUntypedArray, PyUntypedArrayMethods};
use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple, PyType};
use redpoll::{DType, Data, Spec, Tensor};
use redpoll_tensor::Home;

use crate::errors::Raise;

/// Below this many bytes, a copy is quicker than handing a buffer over.
const SMALL: usize = 16 << 10;

/// The elements of a Python object, which this keeps alive.
struct Borrowed {
    _owner: Py<PyAny>,
    address: usize,
    len: usize,
}

impl AsRef<[u8]> for Borrowed {
    fn as_ref(&self) -> &[u8] {
        // SAFETY: the caller of `borrow` guarantees the range, for as long as the owner lives. As
        // with NumPy's own functions, no other thread may resize or write the owner during a call.
        unsafe { std::slice::from_raw_parts(self.address as *const u8, self.len) }
    }
}

/// # Safety
/// Unless `address` is 0, `owner` must hold the bytes of `spec` there.
unsafe fn borrow(owner: &Bound<'_, PyAny>, spec: Spec, address: usize) -> PyResult<Tensor> {
    let data = match (spec.bytes(), address) {
        (0, _) => Vec::new().into(),
        (_, 0) => return Err(PyTypeError::new_err("a tensor without data")),
        (len, _) => Data::from_owner(Borrowed { _owner: owner.clone().unbind(), address, len }),
    };
    Tensor::from_data(spec, data).map_err(Raise::raise)
}

/// The tensor that `object` is, if it is one. For an unsupported tensor, the `TypeError` holds a
/// noun phrase that the caller puts in a sentence.
pub(crate) fn from_python(object: &Bound<'_, PyAny>) -> PyResult<Option<Tensor>> {
    static SCALAR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let py = object.py();
    if let Ok(array) = object.cast::<PyUntypedArray>() {
        return from_array(array, Home::NumPy).map(Some);
    }
    if object.get_type().is_subclass(SCALAR.import(py, "numpy", "generic")?)? {
        return from_array(&plain_array(object, None)?, Home::NumPyScalar).map(Some);
    }
    match TorchTypes::loaded(py)? {
        Some(torch) if object.is_instance(torch.tensor.bind(py))? => torch.borrow(object).map(Some),
        _ => Ok(None),
    }
}

fn plain_array<'py>(
    object: &Bound<'py, PyAny>,
    dtype: Option<DType>,
) -> PyResult<Bound<'py, PyUntypedArray>> {
    static AS_ARRAY: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = object.py();
    let dtype = dtype.map(|dtype| descriptor(py, dtype)).transpose()?;
    Ok(AS_ARRAY.import(py, "numpy", "asarray")?.call1((object, dtype, "C"))?.cast_into()?)
}

fn from_array(array: &Bound<'_, PyUntypedArray>, home: Home) -> PyResult<Tensor> {
    let (py, found) = (array.py(), array.dtype());
    // NumPy's own types have numbers below 256; bf16 is the only other one that we know.
    let dtype = match found.num() {
        ..256 => DType::from_numpy(found.kind(), found.itemsize()).filter(|d| *d != DType::BF16),
        _ => (found.typeobj().name()? == DType::BF16.name()).then_some(DType::BF16),
    };
    let Some(dtype) = dtype.filter(|dtype| dtype.size() == found.itemsize()) else {
        return Err(PyTypeError::new_err(format!("an array of the unsupported dtype {found}")));
    };
    if !array.is_exact_instance_of::<PyUntypedArray>()
        && array.is_instance(&py.import("numpy.ma")?.getattr("MaskedArray")?)?
    {
        return Err(PyTypeError::new_err("a masked array, whose mask would be lost"));
    }
    let array = match array.is_c_contiguous() && found.is_native_byteorder() != Some(false) {
        true => array.clone(),
        false => plain_array(array, Some(dtype))?,
    };
    let spec = Spec::new(dtype, array.shape()).map_err(Raise::raise)?.at_home(home);
    // SAFETY: the array is contiguous, and `spec` has its shape and the size of its elements.
    unsafe { borrow(&array, spec, (*array.as_array_ptr()).fields.data as usize) }
}

/// What is needed of PyTorch to read its tensors.
struct TorchTypes {
    tensor: Py<PyAny>,
    parameter: Py<PyAny>,
    strided: Py<PyAny>,
    dtypes: Vec<(Py<PyAny>, DType)>,
}

impl TorchTypes {
    /// `None` unless the user has imported it.
    fn loaded(py: Python<'_>) -> PyResult<Option<&Self>> {
        static TORCH: PyOnceLock<TorchTypes> = PyOnceLock::new();
        static MODULES: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
        if let Some(torch) = TORCH.get(py) {
            return Ok(Some(torch));
        }
        let torch = MODULES.import(py, "sys", "modules")?.get_item(intern!(py, "torch"))?;
        let Some(torch) = torch.filter(|torch| !torch.is_none()) else { return Ok(None) };
        let dtype = |dtype: &DType| Some((torch.getattr(dtype.name()).ok()?.unbind(), *dtype));
        let found = Self {
            tensor: torch.getattr("Tensor")?.unbind(),
            parameter: torch.getattr("nn")?.getattr("Parameter")?.unbind(),
            strided: torch.getattr("strided")?.unbind(),
            dtypes: DType::ALL.iter().filter_map(dtype).collect(),
        };
        Ok(Some(TORCH.get_or_init(py, || found)))
    }

    /// Whether the elements of `tensor` lie in this process's memory, in order and as they are.
    fn is_plain(&self, tensor: &Bound<'_, PyAny>) -> PyResult<bool> {
        let (py, class) = (tensor.py(), tensor.get_type());
        Ok((class.is(&self.tensor) || class.is(&self.parameter))
            && tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()?
            && tensor.getattr(intern!(py, "layout"))?.is(&self.strided)
            && tensor.call_method0(intern!(py, "is_contiguous"))?.is_truthy()?
            && !tensor.call_method0(intern!(py, "is_neg"))?.is_truthy()?)
    }

    fn borrow(&self, tensor: &Bound<'_, PyAny>) -> PyResult<Tensor> {
        let py = tensor.py();
        let (tensor, device) = match self.is_plain(tensor)? {
            true => (tensor.clone(), None),
            false => {
                let plain = py.import("redpoll._torch")?.call_method1("plain", (tensor,))?;
                let (plain, device): (Bound<'_, PyAny>, Option<String>) = plain.extract()?;
                if !self.is_plain(&plain)? {
                    let class = tensor.get_type().name()?;
                    return Err(PyTypeError::new_err(format!(
                        "a {class}, which is no plain tensor"
                    )));
                }
                (plain, device.map(Into::into))
            }
        };
        let found = tensor.getattr(intern!(py, "dtype"))?;
        let Some((_, dtype)) = self.dtypes.iter().find(|(known, _)| found.is(known)) else {
            return Err(PyTypeError::new_err(format!("a tensor of the unsupported dtype {found}")));
        };
        let shape: Vec<usize> = tensor.getattr(intern!(py, "shape"))?.extract()?;
        let spec = Spec::new(*dtype, &shape).map_err(Raise::raise)?.at_home(Home::Torch(device));
        let address = tensor.call_method0(intern!(py, "data_ptr"))?.extract()?;
        // SAFETY: the tensor is plain, and `spec` has its shape and dtype.
        unsafe { borrow(&tensor, spec, address) }
    }
}

fn descriptor(py: Python<'_>, dtype: DType) -> PyResult<Bound<'_, PyArrayDescr>> {
    static KNOWN: [PyOnceLock<Py<PyArrayDescr>>; DType::ALL.len()] =
        [const { PyOnceLock::new() }; _];
    let known = KNOWN[dtype as usize].get_or_try_init(py, || {
        if dtype == DType::BF16 {
            py.import("ml_dtypes")?;
        }
        PyArrayDescr::new(py, dtype.name()).map(Bound::unbind)
    })?;
    Ok(known.bind(py).clone())
}

/// The memory of an array that Rust filled.
#[pyclass(frozen, module = "redpoll._native")]
struct ArrayBuffer {
    bytes: Vec<u8>,
}

impl Drop for ArrayBuffer {
    fn drop(&mut self) {
        redpoll_sys::memory::recycle(std::mem::take(&mut self.bytes));
    }
}

/// An array that shares its elements with nothing else. Those of `data` are moved if they can be.
fn new_array<'py>(
    py: Python<'py>,
    dtype: DType,
    shape: &[usize],
    data: Data,
) -> PyResult<Bound<'py, PyAny>> {
    let mut dimensions: Vec<_> = shape.iter().map(|n| *n as npyffi::npy_intp).collect();
    let (len, descriptor) = (data.len(), descriptor(py, dtype)?);
    let (mut moved, copied) = match len < SMALL {
        true => (None, Some(data)),
        false => (Some(data.into_vec().map_err(Raise::raise)?), None),
    };
    let (address, flags) = moved
        .as_mut()
        .map_or((ptr::null_mut(), 0), |bytes| (bytes.as_mut_ptr(), npyffi::NPY_ARRAY_WRITEABLE));
    // SAFETY: a tensor's bytes fill its shape. NumPy takes over the descriptor, and then either
    // allocates `len` bytes, which nobody else sees yet, or takes over the object that owns `address`.
    unsafe {
        let raw = PY_ARRAY_API.PyArray_NewFromDescr(
            py,
            npyffi::get_type_object(py, NpyTypes::PyArray_Type),
            descriptor.into_dtype_ptr(),
            dimensions.len() as c_int,
            dimensions.as_mut_ptr(),
            ptr::null_mut(),
            address.cast(),
            flags,
            ptr::null_mut(),
        );
        let (array, raw) =
            (Bound::from_owned_ptr_or_err(py, raw)?, raw.cast::<npyffi::PyArrayObject>());
        if let Some(data) = copied.filter(|_| len > 0) {
            let elements = (*raw).fields.data.cast::<u8>();
            elements.write_bytes(0, len);
            data.read_at(0, std::slice::from_raw_parts_mut(elements, len)).map_err(Raise::raise)?;
        }
        if let Some(bytes) = moved {
            let memory = Bound::new(py, ArrayBuffer { bytes })?;
            if PY_ARRAY_API.PyArray_SetBaseObject(py, raw, memory.into_ptr()) < 0 {
                return Err(PyErr::fetch(py));
            }
        }
        Ok(array)
    }
}

/// `tensor` as an object of the library that it came from.
pub(crate) fn to_python(py: Python<'_>, tensor: Tensor) -> PyResult<Bound<'_, PyAny>> {
    static ADOPT: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let (spec, data) = tensor.into_parts();
    match spec.home() {
        Home::NumPy => new_array(py, spec.dtype(), spec.shape(), data),
        Home::NumPyScalar => {
            new_array(py, spec.dtype(), spec.shape(), data)?.get_item(PyTuple::empty(py))
        }
        Home::Torch(device) => {
            let adopt = ADOPT.import(py, "redpoll._torch", "adopt")?;
            let is_bf16 = spec.dtype() == DType::BF16;
            let dtype = if is_bf16 { DType::I16 } else { spec.dtype() };
            adopt.call1((new_array(py, dtype, spec.shape(), data)?, is_bf16, device.as_deref()))
        }
    }
}
