# Needs a C++17 compiler, the CUDA toolkit and cuDNN 9. `make run` builds and runs it.
CUDA_HOME ?= /usr/local/cuda
# A folder with cuDNN's include/ and lib/. By default pip's, if there is one, or else the system's.
CUDNN_HOME ?= $(shell python3 -c "import nvidia.cudnn as c; print(*c.__path__)" 2>/dev/null)

FOLDERS = $(CUDNN_HOME:%=%/lib) $(CUDA_HOME)/lib64
CXXFLAGS ?= -O2
INCLUDES ?= $(CUDNN_HOME:%=-I%/include) -I$(CUDA_HOME)/include
# cuDNN loads cuBLAS and NVRTC by name, so they are linked although nothing here calls them.
LIBRARIES ?= $(FOLDERS:%=-L%) $(FOLDERS:%=-Wl,-rpath,%) -Wl,--disable-new-dtags,--no-as-needed \
	-l:libcudnn.so.9 -lcudart -lnvrtc -lcublasLt -lcublas

reproducer: reproducer.cpp reference.h problem.h
	$(CXX) -std=c++17 -Wno-deprecated-declarations $(CXXFLAGS) $(INCLUDES) $< $(LIBRARIES) -o $@

.PHONY: run
run: reproducer
	./reproducer
