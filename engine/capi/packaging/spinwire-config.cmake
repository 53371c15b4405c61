# Gives the targets spinwire::spinwire, which is the shared library, and spinwire::static.
if(NOT TARGET spinwire::spinwire)
  get_filename_component(_spinwire_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
  string(REPLACE " " ";" _spinwire_needs "@NEEDS@")

  add_library(spinwire::spinwire SHARED IMPORTED)
  set_target_properties(spinwire::spinwire PROPERTIES
    IMPORTED_LOCATION "${_spinwire_prefix}/lib/libspinwire.so"
    IMPORTED_SONAME libspinwire.so
    INTERFACE_INCLUDE_DIRECTORIES "${_spinwire_prefix}/include")

  add_library(spinwire::static STATIC IMPORTED)
  set_target_properties(spinwire::static PROPERTIES
    IMPORTED_LOCATION "${_spinwire_prefix}/lib/libspinwire.a"
    INTERFACE_INCLUDE_DIRECTORIES "${_spinwire_prefix}/include"
    INTERFACE_LINK_LIBRARIES "-Wl,--gc-sections;${_spinwire_needs}")

  unset(_spinwire_prefix)
  unset(_spinwire_needs)
endif()
