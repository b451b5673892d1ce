// The part of the SYCL runtime that runtime.py needs, as C functions. Each returns null, or the text of its error.
#define CL_TARGET_OPENCL_VERSION 300
#include <sycl/backend/opencl.hpp>
#include <sycl/sycl.hpp>

namespace rtc = sycl::ext::oneapi::experimental;

namespace {

using Bundle = sycl::kernel_bundle<sycl::bundle_state::executable>;
using Sink = void (*)(const void *bytes, size_t size);
constexpr auto opencl = sycl::backend::opencl;

template <class Body> const char *guarded(Body body) {
  static thread_local std::string text;
  try {
    body();
    return nullptr;
  } catch (const std::exception &error) {
    text = error.what();
    return text.c_str();
  }
}

void check(cl_int status, const char *call) {
  if (status != CL_SUCCESS)
    throw std::runtime_error(std::string(call) + " failed with OpenCL error " + std::to_string(status));
}

void save_machine_code(const Bundle &bundle, Sink sink) {
  for (cl_program program : sycl::get_native<opencl>(bundle)) {
    size_t size;
    check(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, nullptr), "clGetProgramInfo");
    std::vector<unsigned char> binary(size);
    unsigned char *data = binary.data();
    check(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof data, &data, nullptr), "clGetProgramInfo");
    sink(data, size);
    clReleaseProgram(program);
  }
}

Bundle load_machine_code(const sycl::queue &queue, const unsigned char *binary, size_t size) {
  cl_device_id device = sycl::get_native<opencl>(queue.get_device());
  cl_context context = sycl::get_native<opencl>(queue.get_context());
  cl_int status;
  cl_program program = clCreateProgramWithBinary(context, 1, &device, &size, &binary, nullptr, &status);
  check(status, "clCreateProgramWithBinary");
  check(clBuildProgram(program, 1, &device, "", nullptr, nullptr), "clBuildProgram");
  return sycl::make_kernel_bundle<opencl, sycl::bundle_state::executable>(program, queue.get_context());
}

} // namespace

extern "C" {

const char *open_cpu_queue(sycl::queue **queue) {
  auto rethrow = [](sycl::exception_list errors) { // the default handler terminates the process
    for (auto &error : errors)
      std::rethrow_exception(error);
  };
  return guarded([&] { *queue = new sycl::queue(sycl::cpu_selector_v, rethrow, sycl::property::queue::in_order{}); });
}

const char *describe_device(sycl::queue *queue, Sink sink) {
  return guarded([&] {
    namespace info = sycl::info::device;
    auto device = queue->get_device();
    auto text = device.get_info<info::name>() + " " + device.get_info<info::driver_version>();
    sink(text.data(), text.size());
  });
}

// Hands each image to the sink: as machine code, which only OpenCL queues give, or as SPIR-V.
const char *compile_source(sycl::queue *queue, const char *source, const char **flags, bool machine_code, Sink sink) {
  return guarded([&] {
    std::vector<std::string> options;
    while (*flags)
      options.push_back(*flags++);
    auto text = rtc::create_kernel_bundle_from_source(queue->get_context(), rtc::source_language::sycl, source);
    Bundle bundle = rtc::build(text, {queue->get_device()}, rtc::properties{rtc::build_options{options}});
    if (machine_code)
      return save_machine_code(bundle, sink);
    for (const auto &image : bundle) {
      auto spirv = image.ext_oneapi_get_backend_content();
      sink(spirv.data(), spirv.size());
    }
  });
}

const char *load_image(sycl::queue *queue, const unsigned char *image, size_t size, bool machine_code, Bundle **bundle) {
  return guarded([&] {
    if (machine_code) {
      *bundle = new Bundle(load_machine_code(*queue, image, size));
      return;
    }
    auto first = reinterpret_cast<const std::byte *>(image);
    std::vector<std::byte> bytes(first, first + size);
    auto spirv = rtc::create_kernel_bundle_from_source(queue->get_context(), rtc::source_language::spirv, bytes);
    *bundle = new Bundle(rtc::build(spirv, {queue->get_device()}));
  });
}

// Leaves `kernel` alone if the image has none of that name.
const char *find_kernel(Bundle *bundle, const char *name, bool machine_code, sycl::kernel **kernel) {
  return guarded([&] {
    if (!machine_code) {
      if (bundle->ext_oneapi_has_kernel(name))
        *kernel = new sycl::kernel(bundle->ext_oneapi_get_kernel(name));
      return;
    }
    cl_program program = sycl::get_native<opencl>(*bundle).front();
    cl_int status;
    cl_kernel native = clCreateKernel(program, name, &status);
    clReleaseProgram(program);
    if (status == CL_INVALID_KERNEL_NAME)
      return;
    check(status, "clCreateKernel");
    *kernel = new sycl::kernel(sycl::make_kernel<opencl>(native, bundle->get_context()));
  });
}

// `words` holds the global and the local range, then the pointers, then the integers.
const char *launch_kernel(sycl::queue *queue, sycl::kernel *kernel, int64_t *words, int pointers, int count, bool wait) {
  return guarded([&] {
    sycl::nd_range<2> range(sycl::range<2>(words[0], words[1]), sycl::range<2>(words[2], words[3]));
    const int64_t *args = words + 4;
    auto event = queue->submit([&](sycl::handler &handler) {
      for (int i = 0; i < pointers; ++i)
        handler.set_arg(i, reinterpret_cast<void *>(args[i]));
      for (int i = pointers; i < count; ++i)
        handler.set_arg(i, int64_t{args[i]});
      handler.parallel_for(range, *kernel);
    });
    if (wait)
      event.wait_and_throw();
  });
}
}
