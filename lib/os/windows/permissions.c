#include "lib/os/thread.h"
#include "lib/os/windows/win32.h"

#include <aclapi.h>
#include <sddl.h>
#include <wchar.h>

static struct {
  TOKEN_USER token;
  char sid[SECURITY_MAX_SID_SIZE];
} user;

static void find_user(void) {
  HANDLE token;
  if (!OpenProcessToken(GetCurrentProcess(), TOKEN_QUERY, &token))
    return;
  GetTokenInformation(token, TokenUser, &user, sizeof user, &(DWORD){0});
  CloseHandle(token);
}

static PSID own_user(void) {
  static OsOnce once;
  os_once(&once, find_user);
  return user.token.User.Sid;
}

static bool is_ours(PSID who) {
  return who && ((own_user() && EqualSid(who, own_user())) || IsWellKnownSid(who, WinLocalSystemSid) ||
                 IsWellKnownSid(who, WinBuiltinAdministratorsSid));
}

/* The first of these authorities stands for the owner. The other's packages get no more than their user has. */
static bool is_no_other_user(PSID who) {
  enum { CREATOR_AUTHORITY = 3, PACKAGE_AUTHORITY = 15 };
  BYTE authority = GetSidIdentifierAuthority(who)->Value[5];
  return is_ours(who) || authority == CREATOR_AUTHORITY || authority == PACKAGE_AUTHORITY;
}

/* Without a list, anyone may do anything. */
static bool keeps_others_out(ACL *list) {
  const ACCESS_MASK writes =
      FILE_WRITE_DATA | FILE_APPEND_DATA | FILE_DELETE_CHILD | WRITE_DAC | WRITE_OWNER | GENERIC_WRITE | GENERIC_ALL;
  for (DWORD i = 0; list && i < list->AceCount; i++) {
    ACCESS_ALLOWED_ACE *entry;
    if (!GetAce(list, i, (void **)&entry))
      return false;
    BYTE type = entry->Header.AceType;
    bool allows = type == ACCESS_ALLOWED_ACE_TYPE || type == ACCESS_ALLOWED_CALLBACK_ACE_TYPE;
    if (allows && !(entry->Header.AceFlags & INHERIT_ONLY_ACE) && entry->Mask & writes &&
        !is_no_other_user(&entry->SidStart))
      return false;
  }
  return list;
}

bool is_trusted(HANDLE handle) {
  PSID owner;
  ACL *list;
  void *permissions;
  if (GetSecurityInfo(handle, SE_FILE_OBJECT, OWNER_SECURITY_INFORMATION | DACL_SECURITY_INFORMATION, &owner, NULL,
                      &list, NULL, &permissions) != ERROR_SUCCESS)
    return false;
  bool trusted = is_ours(owner) && keeps_others_out(list);
  LocalFree(permissions);
  return trusted;
}

void *private_permissions(void) {
  wchar_t *who, text[512] = L"D:P(A;OICI;FA;;;SY)(A;OICI;FA;;;BA)(A;OICI;FA;;;";
  if (!own_user() || !ConvertSidToStringSidW(own_user(), &who))
    return NULL;
  wcscat(wcscat(text, who), L")");
  LocalFree(who);
  void *permissions;
  bool made = ConvertStringSecurityDescriptorToSecurityDescriptorW(text, SDDL_REVISION_1, &permissions, NULL);
  return made ? permissions : NULL;
}
