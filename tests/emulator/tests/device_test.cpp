#include "tests/emulator/runtime/kernels.hpp"
#include "tests/emulator/tests/harness.hpp"

namespace agentgpu::emulator {
namespace {

TEST_CASE("device memory is counted, and is only reached within its allocation") {
  Device device;
  CHECK_FALSE(device.allocate(Device::kMemoryBytes + 1));
  const uint64_t address = device.allocate(16).value();
  CHECK(device.free_bytes() == Device::kMemoryBytes - 16);

  std::array<std::byte, 8> bytes{};
  device.fill(address, std::byte{1}, 16);
  device.fill(address + 12, std::byte{0}, 4);
  device.download(bytes, address + 8);
  CHECK(std::bit_cast<uint64_t>(bytes) == 0x0101'0101);
  CHECK_THROWS_WITH(device.upload(address + 9, bytes), doctest::Contains("not all device memory"));
  CHECK_THROWS_WITH(device.free(address + 8), doctest::Contains("was not allocated"));

  device.free(address);
  CHECK(device.regions() == 0);
  CHECK(device.allocate(16) != address);
  CHECK_THROWS_WITH(device.free(address), doctest::Contains("already free"));
}

TEST_CASE("host memory is registered once, and a kernel can't use it afterwards") {
  Harness harness;
  const std::span bytes = std::as_writable_bytes(std::span(harness.host));
  CHECK_THROWS_WITH(harness.device.register_host(bytes.last(8)), doctest::Contains("registered already"));
  CHECK_THROWS_WITH(harness.device.unregister_host(&bytes[8]), doctest::Contains("not registered"));
  harness.launch("st.u32 [%host], 1;");
  harness.device.unregister_host(bytes.data());
  CHECK_THROWS_WITH(harness.device.run(100), doctest::Contains("freed or unregistered"));
}

TEST_CASE("a stream runs its launches in order, and refuses one that does not fit its kernel") {
  Harness harness;
  harness.launch("st.u32 [%dev], 3;");
  CHECK(harness.run("ld.u32 %r0, [%dev]; mul.lo.u32 %r0, %r0, 5; st.u32 [%dev], %r0;")[0] == 15);
  CHECK_THROWS_WITH(harness.run("", 1025), doctest::Contains("a launch of 1 blocks of 1025 threads"));
}

TEST_CASE("the PTX of a fat binary is found between its other contents") {
  using namespace std::string_literals;
  const auto fat_binary = [](const std::string& contents) {
    std::string bytes = "\x50\xED\x55\xBA\x01\x00\x10\x00"s + std::string(8, '\0') + contents;
    bytes[8] = static_cast<char>(contents.size());
    return bytes;
  };
  CHECK(find_ptx(fat_binary("\x01\0\n\n.version 9.0\0\0\x7F"s).data()) == "\n\n.version 9.0");
  CHECK_THROWS_WITH(find_ptx(fat_binary("squeezed").data()), doctest::Contains("--no-compress"));
  CHECK_THROWS_WITH(find_ptx(std::string(16, 'x').data()), doctest::Contains("another kind of fat binary"));
}

}  // namespace
}  // namespace agentgpu::emulator
