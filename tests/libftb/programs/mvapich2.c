/* The calls that MVAPICH2 makes from MPI_Init to MPI_Abort. Usage: mvapich2 KVS_NAME RANK */
#include "support.h"

#define FTB_EVENT_NORMAL 1
#define FTB_EVENT_RESPONSE 2
#define FTB_MAX_SUBSCRIPTION_STR 128

int main(int argc, char **argv) {
    static const FTB_event_info_t events[] = {
        {"FTB_MPICH_OTHER", "error"},           {"FTB_MPICH_RESOURCES", "error"},
        {"FTB_MPI_PROCS_UNREACHABLE", "error"}, {"FTB_MPI_PROCS_COMM_ERROR", "error"},
        {"FTB_MPI_PROCS_ABORTED", "fatal"},
    };
    EXPECT(argc, 3);
    FTB_client_t info = describe("ftb.mpi.mvapich2", "mvapich2 2.3.7", "NONE");
    FTB_client_handle_t client;
    snprintf(info.client_jobid, sizeof info.client_jobid, "%s", argv[1]);
    OK(FTB_Connect(&info, &client));
    OK(FTB_Declare_publishable_events(client, NULL, events, COUNT(events)));

    FTB_event_properties_t properties;
    FTB_event_handle_t discarded;
    memset(&properties, 0xA5, sizeof properties);
    properties.event_type = FTB_EVENT_NORMAL;
    snprintf(properties.event_payload, FTB_MAX_PAYLOAD_DATA, "[id: {%s:{%s}}]", argv[1], argv[2]);
    OK(FTB_Publish(client, "FTB_MPI_PROCS_ABORTED", &properties, &discarded));
    OK(FTB_Disconnect(client));
    _exit(0); /* it dies without the help of exit handlers */
}
