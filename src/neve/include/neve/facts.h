// Tells Python what only C++ knows of a variant, such as its tiles and the sizes of its scratch. No GPU is needed.
#pragma once

#include <neve/ffi.h>

#include <initializer_list>

namespace neve {

// Lines of `name=value`, which runtime/exports.py reads.
class Facts {
 public:
  struct Fact {
    const char* name;
    int64_t value;
  };

  void add_line(std::initializer_list<Fact> facts) {
    for (const auto& [name, value] : facts) append("%s=%lld ", name, static_cast<long long>(value));
    append("%c", '\n');
  }

  TVMFFIByteArray text() const { return {text_, length_}; }

 private:
  template <class... Args>
  void append(const char* format, Args... args) {
    length_ += std::snprintf(text_ + length_, sizeof text_ - length_, format, args...);
    if (length_ >= sizeof text_) fail("RuntimeError", "a fault in neve: its facts exceed %zu bytes", sizeof text_);
  }

  char text_[4096];
  size_t length_ = 0;
};

// Checks what neve's Python gave a launcher. A failure is a fault in neve, and not in the user's arguments.
inline void expect_at_least(const char* what, int64_t given, int64_t needed) {
  if (given >= needed) return;
  fail("RuntimeError", "a fault in neve: %s is %lld, but must be at least %lld", what, static_cast<long long>(given),
       static_cast<long long>(needed));
}

namespace detail {

inline int return_facts(void (*list)(Facts&), TVMFFIAny* result) {
  return report_errors([&] {
    Facts facts;
    list(facts);
    const TVMFFIByteArray text = facts.text();
    return TVMFFIStringFromByteArray(&text, result);
  });
}

}  // namespace detail
}  // namespace neve

// Makes `void list(Facts&)` callable as `module.facts`, which returns the text.
#define NEVE_EXPORT_FACTS(list)                                                                            \
  extern "C" TVM_FFI_DLL_EXPORT int __tvm_ffi_facts(void*, const TVMFFIAny*, int32_t, TVMFFIAny* result) { \
    return ::neve::detail::return_facts(list, result);                                                     \
  }
