/* Loads the library as Open MPI loads a component, and unloads it while it is connected. */
#include <dlfcn.h>

#include "support.h"

#define LOADED(function) ((__typeof__(&function))dlsym(library, #function))

int main(int argc, char **argv) {
    void *library = dlopen(argv[argc - 1], RTLD_NOW);
    EXPECT(library != NULL, 1);
    FTB_client_t info = describe("ftb.mpi.plugin", "plugin", "NONE");
    FTB_client_handle_t client;
    FTB_event_info_t event = {"UNLOADING", "info"};
    OK(LOADED(FTB_Connect)(&info, &client));
    OK(LOADED(FTB_Declare_publishable_events)(client, NULL, &event, 1));
    OK(LOADED(FTB_Publish)(client, "UNLOADING", NULL, &(FTB_event_handle_t){0}));
    OK(dlclose(library));
    EXPECT(dlopen(argv[argc - 1], RTLD_NOW | RTLD_NOLOAD) == library, 1);
    return 0;
}
