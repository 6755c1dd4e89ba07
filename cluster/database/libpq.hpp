// The functions of libpq that are used.
#pragma once

#include <libpq-fe.h>

#include "cluster/shared_library.hpp"

namespace agentgpu::cluster {

struct Libpq {
  SharedLibrary library{"libpq.so.5", "libpq5"};
  AGENTGPU_IMPORT(PQclear);
  AGENTGPU_IMPORT(PQconnectdbParams);
  AGENTGPU_IMPORT(PQconninfoFree);
  AGENTGPU_IMPORT(PQconninfoParse);
  AGENTGPU_IMPORT(PQconsumeInput);
  AGENTGPU_IMPORT(PQerrorMessage);
  AGENTGPU_IMPORT(PQfinish);
  AGENTGPU_IMPORT(PQflush);
  AGENTGPU_IMPORT(PQfreemem);
  AGENTGPU_IMPORT(PQgetResult);
  AGENTGPU_IMPORT(PQgetisnull);
  AGENTGPU_IMPORT(PQgetlength);
  AGENTGPU_IMPORT(PQgetvalue);
  AGENTGPU_IMPORT(PQisBusy);
  AGENTGPU_IMPORT(PQntuples);
  AGENTGPU_IMPORT(PQresultErrorField);
  AGENTGPU_IMPORT(PQresultStatus);
  AGENTGPU_IMPORT(PQsendQueryParams);
  AGENTGPU_IMPORT(PQserverVersion);
  AGENTGPU_IMPORT(PQsetNoticeReceiver);
  AGENTGPU_IMPORT(PQsetnonblocking);
  AGENTGPU_IMPORT(PQsocket);
  AGENTGPU_IMPORT(PQtransactionStatus);
};

inline const Libpq& pq() {
  static const Libpq kFunctions;
  return kFunctions;
}

}  // namespace agentgpu::cluster
